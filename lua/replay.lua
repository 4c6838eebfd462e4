#!lua flags=allow-oom
-- Run dead jobs again. Fields: ids, and the token that they must have, or nil.
-- Reply: verdicts, and whether messages wait.
-- Uses: admission, job_commands, lifecycle, links, request, rows, store

return writing(function(ids, token)
  return change_each(ids, function(job)
    if job.state ~= DEAD then return 'stale' end
    if job.x.stranded then return 'stranded' end
    if not retake_key(job) then return 'taken' end
    revive(job)
    enter(job, PENDING, now)
  end, nil, token)
end)
