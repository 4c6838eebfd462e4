#!lua flags=allow-oom
-- Remove a batch of the jobs in one state. Fields: the state's letter.
-- Reply: verdicts, and whether mail waits.
-- Uses: lifecycle, links, reading, request, rows, store

return writing(function(state)
  local ids = deletable(ids_in(state, 0, BATCH))
  local reply = change_each(ids, remove_or_withdraw)
  for n, verdict in ipairs(reply[1]) do
    if verdict == 'gone' then
      defer('ZREM', INDEX[state], ids[n])
      write_off(ids[n], state)
    end
  end
  return reply
end)
