#!lua flags=allow-oom
-- Delete jobs. Fields: ids, and the letters of the states that they must be in, or nil.
-- Reply: verdicts, and whether messages wait.
-- Uses: job_commands, request

return writing(function(ids, states)
  return change_each(ids, remove_or_cancel, states)
end)
