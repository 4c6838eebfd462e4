#!lua flags=allow-oom
-- Remove a batch of the jobs in one state. Fields: the state's letter.
-- Reply: verdicts, and whether messages wait.
-- Uses: job_commands, lifecycle, queries, request, rows, store, tuning

return writing(function(state)
  local ids = deletable(ids_in(state, 0, BATCH))
  local reply = change_each(ids, remove_or_cancel)
  for n, verdict in ipairs(reply[1]) do
    if verdict == 'gone' then
      defer('ZREM', INDEX[state], ids[n])
      forget_missing(ids[n], state)
    end
  end
  return reply
end)
