#!lua flags=no-writes
-- Read schedules' logs. Fields: names.
-- Reply: the logs, and a list of the id, state and last error of each of their jobs that is stored.
-- Uses: queries, request, rows, schedule_logs

return reading(function(names)
  local logs, jobs = {}, {}
  for n, name in ipairs(names) do
    logs[n] = load_log(name)
    for _, run in ipairs(logs[n][1]) do
      local job = load_job(run[3])
      if job and not has_lapsed(job) then
        jobs[#jobs + 1] = {job.id, job.state, short_error(job)}
      end
    end
  end
  return {logs, jobs}
end)
