#!lua flags=allow-oom
-- Delete jobs in any state. Fields: ids. Reply: verdicts, and whether messages wait.
-- Uses: job_commands, request

return writing(function(ids)
  return change_each(ids, remove_or_cancel)
end)
