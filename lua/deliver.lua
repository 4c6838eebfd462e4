#!lua flags=allow-oom
-- Take another queue's messages, each once.
-- Fields: that queue; a list of number, event, joined ids, cause, gate.
-- Reply: whether messages wait here.
-- Uses: links, request, store

return writing(function(source, messages)
  local taken = tonumber(call('HGET', K.peers, source)) or 0
  for _, message in ipairs(messages) do
    if message[1] > taken then
      taken = message[1]
      apply_event(message[2], message[3], message[4], message[5])
    end
  end
  if queue_number and taken > 0 then call('HSET', K.peers, source, digits(taken)) end
  fan_out()
  return has_messages()
end)
