#!lua flags=no-writes
-- Read the labels of the outboxes that have sent rows to this queue.
-- Uses: request, store

return reading(function()
  local packed = call('HGET', K.meta, 'senders')
  return packed and cmsgpack.unpack(packed) or {}
end)
