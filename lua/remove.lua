#!lua flags=allow-oom
-- Delete jobs in any state. Fields: ids. Reply: verdicts, and whether mail waits.
-- Uses: links, request

return writing(function(ids)
  return change_each(ids, remove_or_withdraw)
end)
