#!lua flags=no-writes
-- Named limiters as they are now. Fields: ids; their costs; or, with no ids, a name whose keys to
--   list or '' for the names, the id to go on after, and a limit.
-- Reply: the model's `LimiterUse` for each.
-- Uses: request, shared_limits, store, tuning

local function page_of(keys_of, after, limit)
  local kind, prefix = keys_of == '' and '0' or '1', keys_of == '' and '' or keys_of .. ' '
  local from = after == '' and '[' .. kind .. prefix or '(' .. kind .. after
  local to, count = '(' .. kind .. prefix .. '\255', digits(math.min(limit, BATCH))
  local ids = call('ZRANGEBYLEX', K.ids, from, to, 'LIMIT', '0', count)
  for n, entry in ipairs(ids) do ids[n] = string.sub(entry, 2) end
  return ids
end

-- How many entries of `ids` come before a text. Lua's `<` would follow the server's locale.
local function rank_at(text)
  local low, high = 0, call('ZCARD', K.ids)
  while low < high do
    local middle, n = math.floor((low + high) / 2), 1
    local found = call('ZRANGE', K.ids, digits(middle), digits(middle))[1]
    while n < #text and string.byte(found, n) == string.byte(text, n) do n = n + 1 end
    if (string.byte(found, n) or -1) < string.byte(text, n) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

local function count_keys(name)
  return page_of(name, '', 1)[1] and rank_at('1' .. name .. '!') - rank_at('1' .. name .. ' ') or 0
end

return reading(function(ids, costs, keys_of, after, limit)
  open_limiters(0)
  local uses = {}
  for n, id in ipairs(ids[1] and ids or page_of(keys_of, after, limit)) do
    local limiter, used, waiting = load_shared(id), {}, {}
    local r = limiter.r
    for m, sum in ipairs(limiter.sums) do used[m] = sum + limiter.reserved end
    for _, waiter in ipairs(r.waiters) do
      if waiter.told > 0 then waiting[#waiting + 1] = waiter.queue end
    end
    uses[n] = {
      id, limiter.base.r.is_defined or false, limiter.concurrency or 0, limiter.rates,
      r.paused or false, (r.held or now) - now, limiter.places,
      used, math.max(opens_alone_at(limiter, costs[n] or 1) - now, 0), waiting,
      {r.concurrency or 0, r.rates or {}}, {r.declared_concurrency or 0, r.declared_rates or {}},
      limiter.base == limiter and count_keys(id) or 0,
    }
  end
  return uses
end)
