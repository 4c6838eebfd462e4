#!lua flags=allow-oom
-- Report progress. Fields: id, token, value. Reply: a verdict.
-- Uses: lifecycle, request, rows

return writing(function(id, token, value)
  local verdict, job = fence(id, token)
  if verdict == 'ok' then
    job.x.progress, changed[1] = value, id
    save(job)
  end
  return verdict
end)
