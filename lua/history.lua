#!lua flags=no-writes
-- Read the newest samples. Fields: how many. Reply: each as msgpack, oldest first.
-- Uses: request, store

return reading(function(limit)
  return call('LRANGE', K.history, digits(-limit), '-1')
end)
