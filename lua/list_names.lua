#!lua flags=no-writes
-- Read a page of an index of groups or schedules. Fields: its kind, offset, limit. Reply: names.
-- Uses: indexes, queries, request, store, tuning

return reading(function(kind, offset, limit)
  local count = math.min(limit, BATCH)
  local function scored(key, least, most)
    return call('ZRANGEBYSCORE', key, least, most, 'LIMIT', digits(offset), digits(count))
  end
  if kind == 'stopped' then return scored(K.stopped, '-inf', digits(-stored_now() - 1)) end
  if kind == 'paused' then return scored(K.ticks, digits(FOREVER), '+inf') end
  return range_of(kind == 'limited' and K.limited or K.failing, offset, count)
end)
