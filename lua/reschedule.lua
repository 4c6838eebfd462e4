#!lua flags=allow-oom
-- Bring a scheduled job forward. Fields: id, token, delay. Reply: a verdict.
-- Uses: lifecycle, request, rows, store

return writing(function(id, token, delay)
  local job = load_job(id)
  if not job or is_finished(job.state) then return 'gone' end
  if job.state ~= SCHEDULED or job.attempts ~= token then return 'stale' end
  leave(job)
  ready(job, math.min(job.at, now + delay))
  return 'ok'
end)
