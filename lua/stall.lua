#!lua flags=allow-oom
-- Note that a running job waits for room, or no longer does.
-- Fields: id, token, whether it waits, the full queue if it is not the server. Reply: a verdict.
-- Uses: lifecycle, request, rows

return writing(function(id, token, is_waiting, full_queue)
  local verdict, job = fence(id, token)
  if verdict == 'ok' then
    job.x.stalled, job.x.full_queue = is_waiting and token or nil, full_queue
    save(job)
  end
  return verdict
end)
