#!lua flags=allow-oom
-- Raise pending jobs to at least a priority. Fields: ids, priority.
-- Uses: lifecycle, request, rows, store

return writing(function(ids, priority)
  load_rows(ids)
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if job and job.state == PENDING and (job.x.priority or 0) < priority then
      leave(job)
      job.x.priority = nonzero(priority)
      enter(job, PENDING, job.at)
    end
  end
end)
