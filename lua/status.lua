#!lua flags=no-writes
-- Count what an operator looks for. Reply: the fields of the model's `StatusCounts`.
-- Uses: indexes, limits, lost_workers, request, store, tuning, workers

local function count_workers()
  local serving, late, lost = 0, 0, 0
  for _, presence in ipairs(call('HVALS', K.workers)) do
    local _, ends = cmsgpack.unpack_one(presence)
    if is_lost(ends) then
      lost = lost + 1
    elseif is_live(ends) and ends < now + LATE_WITHIN then
      late = late + 1
    elseif is_live(ends) then
      serving = serving + 1
    end
  end
  for _, presence in pairs(lost_workers()) do lost = lost + (is_lost(presence[2]) and 1 or 0) end
  return serving, late, math.min(lost, MAX_LOST_WORKERS)
end

-- A few groups are counted one by one, which is right whichever release changed them.
local function count_groups()
  if call('HLEN', K.groups) > BATCH then
    local paused = call('ZCOUNT', K.stopped, '-inf', digits(-FOREVER))
    local held = call('ZCOUNT', K.stopped, '-inf', digits(-stored_now() - 1)) - paused
    return paused, held, call('ZCARD', K.limited), Q.indexing and Q.indexing.done or false
  end
  local paused, held, limited = 0, 0, 0
  local all = call('HGETALL', K.groups)
  for n = 1, #all, 2 do
    local r = unpack_limiter(all[n], all[n + 1])
    if r.paused then paused = paused + 1 elseif stopped_until(r) then held = held + 1 end
    if is_limited(r) then limited = limited + 1 end
  end
  return paused, held, limited, false
end

return reading(function()
  local serving, late, lost = count_workers()
  local paused, held, limited, is_indexed = count_groups()
  return {
    serving, late, lost, paused, held, limited,
    call('ZCARD', K.failing), call('ZCOUNT', K.ticks, digits(FOREVER), '+inf'), is_indexed,
  }
end)
