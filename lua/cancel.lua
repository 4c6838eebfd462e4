#!lua flags=allow-oom
-- Cancel jobs; an active one is only marked.
-- Fields: ids, and the letters of the states that they must be in, or nil.
-- Reply: verdicts, and whether messages wait.
-- Uses: job_commands, lifecycle, request

return writing(function(ids, states)
  return change_each(ids, cancel, states)
end)
