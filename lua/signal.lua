#!lua
-- Save a record for a job, and wake the job if it waits for that one.
-- Fields: id, name, value. Reply: a verdict.
-- Uses: lifecycle, request, rows, store

return writing(function(id, name, value)
  local job = load_job(id)
  if not job or is_kept(job.state) then return 'gone' end
  local verdict = add_record(job, name, body(value))
  if verdict == 'ok' then
    job.x.signalled = job.x.signalled or {}
    table.insert(job.x.signalled, job.x.records - 1)
    table.insert(job.x.signalled, now)
  end
  if job.x.awaiting == name then
    leave(job)
    ready(job, now)
  elseif verdict == 'ok' then
    notify(job, WAKE_SIGNAL)
  end
  return verdict
end)
