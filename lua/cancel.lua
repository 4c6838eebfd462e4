#!lua flags=allow-oom
-- Cancel jobs; an active one is only marked.
-- Fields: ids, and the letters of the states that they must be in, or nil.
-- Reply: verdicts, and whether messages wait.
-- Uses: job_commands, lifecycle, request, rows

return writing(function(ids, states)
  return change_each(ids, function(job)
    if is_kept(job.state) then return 'gone' end
    if job.state == ACTIVE then
      job.x.cancelling = true
      save(job)
      return 'cancelling'
    end
    if cancel_staged(job) then return 'cancelling' end
    leave(job)
    job.x.stranded = nil
    finish(job, CANCELLED)
  end, states)
end)
