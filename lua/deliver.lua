#!lua flags=allow-oom
-- Take another queue's letters, each once.
-- Fields: that queue; a list of number, news, joined ids, cause, gate.
-- Reply: whether mail waits here.
-- Uses: links, request, store

return writing(function(source, letters)
  local taken = tonumber(call('HGET', K.peers, source)) or 0
  for _, letter in ipairs(letters) do
    if letter[1] > taken then
      taken = letter[1]
      tell(letter[2], letter[3], letter[4], letter[5])
    end
  end
  if queue_number and taken > 0 then call('HSET', K.peers, source, digits(taken)) end
  walk()
  return has_mail()
end)
