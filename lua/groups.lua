#!lua flags=no-writes
-- Read the named groups, or a page from the longest backlog down. Fields: names, offset, limit.
-- Reply: the names, and a packed record or false for each.
-- Uses: limits, queries, request, store, tuning

return reading(function(names, offset, limit)
  if #names == 0 then names = range_of(K.backlog, offset, math.min(limit, BATCH)) end
  local records = #names > 0 and call('HMGET', K.groups, unpack(names)) or {}
  for n, packed in ipairs((Q.stepped or Q.weighted) and records or {}) do
    records[n] = cmsgpack.pack(cache_limiter(names[n], packed).r)
  end
  return {names, records}
end)
