#!lua flags=allow-oom
-- Run dead jobs again. Fields: ids. Reply: verdicts, and whether messages wait.
-- Uses: admission, job_commands, lifecycle, links, request, rows, store

return writing(function(ids)
  return change_each(ids, function(job)
    if job.state ~= DEAD then return 'stale' end
    if job.x.stranded then return 'stranded' end
    if not retake_key(job) then return 'taken' end
    revive(job)
    enter(job, PENDING, now)
  end)
end)
