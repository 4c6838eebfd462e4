#!lua flags=allow-oom
-- Let some receipts go, and delete those that went a while ago.
-- Fields: their keys. Reply: the mark.
-- Uses: request, store, tuning

return unregistered() or writing(function(keys)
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
