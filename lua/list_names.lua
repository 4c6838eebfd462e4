#!lua flags=no-writes
-- Read a page of an index of groups or schedules. Fields: its kind, offset, limit. Reply: names.
-- Uses: indexes, queries, request, store, tuning

return reading(function(kind, offset, limit)
  local count = math.min(limit, BATCH)
  local function scored(key, least, most)
    return call('ZRANGEBYSCORE', key, least, most, 'LIMIT', digits(offset), digits(count))
  end
  if kind == 'paused' then return scored(K.ticks, digits(FOREVER), '+inf') end
  if kind == 'failing' then return range_of(K.failing, offset, count) end
  -- Release 0.1.0 may have changed a group since it was indexed.
  local found, test = {}, kind == 'stopped' and stopped_until or is_limited
  local names = kind == 'stopped' and scored(K.stopped, '-inf', digits(-stored_now() - 1))
  for _, group in ipairs(names or range_of(K.limited, offset, count)) do
    if test(stored_group(group)) then found[#found + 1] = group end
  end
  return found
end)
