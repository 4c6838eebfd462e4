#!lua flags=allow-oom
-- Let some receipts go, and delete those that went a while ago.
-- Fields: their keys; the sender's label, or ''. Reply: the mark.
-- Uses: request, store, tuning

local function note_sender(sender)
  local packed = call('HGET', K.meta, 'senders')
  local senders = packed and cmsgpack.unpack(packed) or {}
  for _, known in ipairs(senders) do
    if known == sender then return end
  end
  if #senders >= MAX_SENDERS then table.remove(senders, 1) end
  senders[#senders + 1] = sender
  call('HSET', K.meta, 'senders', cmsgpack.pack(senders))
end

return unregistered() or writing(function(keys, sender)
  if sender ~= '' then note_sender(sender) end
  if keys[1] then
    Q.mark, Q.forgotten = math.max((Q.mark or 0) + 1, now), plus(Q.forgotten, #keys)
    call('RPUSH', K.forgotten, cmsgpack.pack(Q.mark, keys))
  end
  local deleted = 0
  while deleted < 8 * BATCH and Q.forgotten do
    local mark, old = cmsgpack.unpack(call('LINDEX', K.forgotten, '0'))
    if mark + FORGOTTEN_FOR > now and Q.forgotten <= MAX_FORGOTTEN then break end
    call('LTRIM', K.forgotten, '1', '-1')
    for _, key in ipairs(old) do defer('HDEL', K.receipts, key) end
    Q.deleted_mark, Q.forgotten, deleted = mark, plus(Q.forgotten, -#old), deleted + #old
  end
  return Q.mark or 0
end)
