-- Groups and limits: which group may start a job, and when.
--
-- A limiter wraps a group's stored limiter state `r`. Beyond the model's fields, that has `top`,
-- the best rank among its pending jobs, and `timer`. A rank is minus a priority.
--
-- Members, all compared as bytes:
--   grouped  the group's key, the rank, the id
--            (in a subqueue, the byte 255, its needs and a tab come before the rank)
--   order    the group's key, the id, the rank; only jobs with a priority, for ordered groups
--   turns    the turn and the group, scored by rank
--   waiting  the group, scored by a time before which none of its jobs was pending
-- Uses: request, store, tuning, wait_lists

RANK_BIAS = 2147483648

limiters = {}
limiter_list = {}
touched = {}

function shift_limiter(r, change)  -- Lazy
  r.held, r.rest = r.held and r.held + change, r.rest and r.rest + change
  for n = 1, r.spent and #r.spent or 0, 2 do r.spent[n] = r.spent[n] + change end
end

function group_key(group)  -- Inline
  return struct.pack('>H', #group) .. group
end

-- Release 0.1.0 cannot read a limiter state that has a field that it does not know. So those of
-- a weight or a cap are stored in `data`, and `Q.weighted` counts the groups that have them.
function unpack_limiter(group, packed)
  local r = packed and cmsgpack.unpack(packed) or {}
  local weighted = Q.weighted and read('HGET', K.data, '*' .. group)
  if weighted then r.weight, r.served, r.place, r.max_pending = cmsgpack.unpack(weighted) end
  return r, weighted
end

function cache_limiter(group, packed)
  local r, weighted = unpack_limiter(group, packed)
  if Q.stepped then shift_limiter(r, -Q.stepped) end
  local limiter = {
    group = group, key = group_key(group), r = r, packed = packed, weighted = weighted,
    listed_turn = r.turn, listed_rank = r.rank, listed_timer = r.timer, listed_pending = r.pending,
    touched = false, buffer = false, cursor = 1, since = false, has_lost = false,
  }
  limiters[group], limiter_list[#limiter_list + 1] = limiter, limiter
  return limiter
end

function limiter_of(group)
  return limiters[group] or cache_limiter(group, call('HGET', K.groups, group))
end

function touch(limiter)
  if not limiter.touched then limiter.touched, touched[#touched + 1] = true, limiter end
end

-- The concurrency, rate, order and weight in force for a group: its own, else the defaults.
function rules_of(r)
  local defaults, ordered = Q.defaults, r.ordered
  if ordered == nil then ordered = defaults.ordered end
  local concurrency = ordered and 1 or r.concurrency or defaults.concurrency
  return concurrency, r.rate or defaults.rate, ordered, r.weight
end

-- `spent` is flat: a time, a cost, a time, a cost.
function fits_at(r, rate, cost)  -- Lazy
  local log, time = r.spent, 0
  if not rate or not log then return 0 end
  local excess = cost - rate[1]
  for n = 2, #log, 2 do excess = excess + log[n] end
  for n = 2, #log, 2 do
    if excess <= 0 then break end
    excess, time = excess - log[n], log[n - 1] + rate[2]
  end
  return time
end

function expire_spent(r, rate)
  local log, first = r.spent, 1
  if not log then return end
  while rate and log[first] and log[first] + rate[2] <= now do first = first + 2 end
  if not rate or not log[first] then
    r.spent = nil
  elseif first > 1 then
    r.spent = {unpack(log, first)}
  end
end

function unspent(r, rate)
  if not rate then return FOREVER end
  local log, left = r.spent or {}, rate[1]
  for n = 2, #log, 2 do
    if log[n - 1] + rate[2] > now then left = left - log[n] end
  end
  return left
end

function spend(r, rate, cost, lag)
  expire_spent(r, rate)
  local log, floor = r.spent or {}, math.floor
  local size, stamp = #log, now + math.min(lag, floor(rate[2] / WINDOW_PER_LAG))
  local bucket = math.max(1, floor(rate[2] / RATE_BUCKETS))
  if size > 0 and floor(stamp / bucket) <= floor(log[size - 1] / bucket) then
    log[size - 1], log[size] = math.max(stamp, log[size - 1]), log[size] + cost
  else
    log[size + 1], log[size + 2] = stamp, cost
  end
  r.spent = log
end

function pack_rank(rank)
  return struct.pack('>I4', rank + RANK_BIAS)
end

-- The rank and id at the end of a member of `grouped`.
function unpack_member(member)
  local rank, id = struct.unpack('>I4c14', member, #member - 17)
  return rank - RANK_BIAS, id
end

function join_group(limiter, rank, id, at)
  local r, packed_rank = limiter.r, pack_rank(rank)
  if not r.pending or at < now then limiter.since = math.min(limiter.since or at, at) end
  defer('ZADD', K.grouped, '0', limiter.key .. packed_rank .. id)
  if rank ~= 0 then defer('ZADD', GROUP_ORDER, '0', limiter.key .. id .. packed_rank) end
  if not r.pending or (r.top and rank < r.top) then r.top = rank end
  if r.holder == id then r.holder_rank = rank end
  r.pending, r.rest, limiter.buffer = plus(r.pending, 1), nil, false
  touch(limiter)
end

function count_left(limiter, count)
  local r = limiter.r
  r.pending, r.top, r.rest, limiter.has_lost = plus(r.pending, -count), nil, nil, true
  touch(limiter)
end

function leave_group(limiter, rank, id, known_member)
  local r, member = limiter.r, known_member or limiter.key .. pack_rank(rank) .. id
  defer('ZREM', K.grouped, member)
  if rank ~= 0 then defer('ZREM', GROUP_ORDER, limiter.key .. id .. pack_rank(rank)) end
  if limiter.buffer and limiter.buffer[limiter.cursor] == member then
    limiter.cursor = limiter.cursor + 1
  else
    limiter.buffer = false
  end
  if r.holder == id then r.holder_rank = nil end
  count_left(limiter, 1)
end

-- For the next jobs in its buffer, which have one rank. A range is removed with one search.
function leave_buffered(limiter, rank, ids, count)
  local r, buffer, first = limiter.r, limiter.buffer, limiter.cursor
  if count < 4 or rank ~= 0 or r.holder then
    for n = 1, count do leave_group(limiter, rank, ids[n], buffer[first + n - 1]) end
    return
  end
  read('ZREMRANGEBYLEX', K.grouped, '[' .. buffer[first], '[' .. buffer[first + count - 1])
  limiter.cursor = first + count
  count_left(limiter, count)
end

-- For jobs that join or leave its subqueues.
function count_throttled(limiter, change, at)
  local r = limiter.r
  if at and (not r.pending or at < now) then limiter.since = math.min(limiter.since or at, at) end
  r.pending, r.throttled, r.rest = plus(r.pending, change), plus(r.throttled, change), nil
  touch(limiter)
end

-- How many of a group's pending jobs are in no subqueue.
function unthrottled(r)  -- Inline
  return (r.pending or 0) - (r.throttled or 0)
end

function count_active(group, change)
  local limiter = limiter_of(group)
  limiter.r.active = plus(limiter.r.active, change)
  touch(limiter)
end

function release_order(group, id)
  local limiter = limiter_of(group)
  if limiter.r.holder == id then
    limiter.r.holder = nil
    touch(limiter)
  end
end

function members_from(key, prefix, count)
  return read('ZRANGEBYLEX', key, '[' .. prefix, '(' .. prefix .. '\255', 'LIMIT', '0', count)
end

function fill_buffer(limiter, count)
  limiter.buffer, limiter.cursor = members_from(K.grouped, limiter.key, digits(count)), 1
end

-- Lua's `<` follows the server's locale, and ids are in byte order.
function is_lower(a, b)
  for n = 4, 14 do
    local left, right = string.byte(a, n), string.byte(b, n)
    if left ~= right then return left < right end
  end
end

-- The rank and id of the job that a group with pending jobs would start.
function next_of(limiter, ordered)
  if not ordered then
    if not (limiter.buffer and limiter.buffer[limiter.cursor]) then
      fill_buffer(limiter, limiter.buffer and #limiter.buffer * 2 or 1)
    end
    return unpack_member(limiter.buffer[limiter.cursor])
  end
  if limiter.r.holder then return limiter.r.holder_rank, limiter.r.holder end
  return first_made(limiter)
end

-- The rank and id of the pending job with the lowest id.
function first_made(limiter)
  local plain = members_from(K.grouped, limiter.key .. pack_rank(0), '1')[1]
  local ranked = members_from(GROUP_ORDER, limiter.key, '1')[1]
  if ranked then
    local id, rank = struct.unpack('>c14I4', ranked, #ranked - 17)
    if not plain or is_lower(id, string.sub(plain, -14)) then return rank - RANK_BIAS, id end
  end
  if plain then return unpack_member(plain) end
end

function is_below_limit(r, concurrency)  -- Inline
  return not r.paused and (not concurrency or (r.active or 0) < concurrency)
end

function has_slot(r, concurrency, ordered)
  if r.pending == r.throttled or (ordered and r.holder and not r.holder_rank) then return false end
  return is_below_limit(r, concurrency)
end

function opens_at(r, rate)
  return math.max(r.held or 0, r.rest or 0, rate and fits_at(r, rate, 1) or 0)
end

function review(limiter, served)
  local r = limiter.r
  local concurrency, rate, ordered, weight = rules_of(r)
  local turn, rank, timer
  -- A group gives up its `turn` once it has been served as often as its weight.
  local count = (r.served or 0) + (served and 1 or 0)
  if count >= (weight or 1) then
    r.served, r.place, r.turn = nil, nil, nil
  elseif count > 0 then
    r.served, r.place, r.turn = count, r.place or r.turn, r.place or r.turn
  end
  limiter.touched = false
  expire_spent(r, rate)
  if r.held and r.held <= now then r.held = nil end
  if r.rest and r.rest <= now then r.rest = nil end
  if has_slot(r, concurrency, ordered) then
    timer = nonzero(opens_at(r, rate))
    if not timer then
      turn = r.turn
      if not turn then
        turn = Q.turn + 1
        Q.turn = turn
      end
      rank = not ordered and r.top or next_of(limiter, ordered)
      if not ordered then r.top = rank end
    end
    wake = true
  elseif not r.pending and not r.active then
    timer = nonzero(math.max(r.held or 0, r.spent and r.spent[#r.spent - 1] + rate[2] or 0))
  end
  if r.has_sleepers and not r.throttled then
    r.has_sleepers = nil
  elseif r.has_sleepers and is_below_limit(r, concurrency) then
    timer = nonzero(opens_at(r, rate))
    if not timer then
      r.has_sleepers = wake_some('g' .. limiter.group) or nil
      timer = r.has_sleepers and now + WAKE_AGAIN
    end
    wake = true
  end
  r.turn, r.rank, r.timer = turn, rank, timer
end

function review_touched()  -- Lazy
  for _, limiter in ipairs(touched) do
    if limiter.touched then review(limiter) end
  end
  touched = {}
  index_limiters()
end

function turn_member(limiter, turn)
  return struct.pack('>I7', turn) .. limiter.group
end

-- Make `turns` and the timers agree with the limiters. Removals go first, to be one call.
function index_limiters()
  for _, limiter in ipairs(limiter_list) do
    local r = limiter.r
    if limiter.listed_turn and limiter.listed_turn ~= r.turn then
      defer('ZREM', K.turns, turn_member(limiter, limiter.listed_turn))
    end
    if limiter.listed_timer and not r.timer then set_timer('g' .. limiter.group, nil) end
  end
  for _, limiter in ipairs(limiter_list) do
    local r = limiter.r
    if r.turn and (limiter.listed_turn ~= r.turn or limiter.listed_rank ~= r.rank) then
      defer('ZADD', K.turns, digits(r.rank), turn_member(limiter, r.turn))
    end
    if r.timer and r.timer ~= limiter.listed_timer then set_timer('g' .. limiter.group, r.timer) end
    limiter.listed_turn, limiter.listed_rank, limiter.listed_timer = r.turn, r.rank, r.timer
  end
end

minted_times = {}

-- When an id was made, rounded down by a quarter of a second at most.
function minted_at(id)
  local prefix = string.sub(id, 4, 9)
  if not minted_times[prefix] then
    local value = 0
    for _, code in ipairs({string.byte(prefix, 1, 6)}) do
      value = value * 62 + code - (code > 96 and 61 or code > 64 and 55 or 48)
    end
    minted_times[prefix] = (math.floor(value * (916132832 / 4194304)) + EPOCH_MS) * 1000
  end
  return minted_times[prefix]
end

function add_bound(bounds, time, group)
  bounds[#bounds + 1], bounds[#bounds + 2] = digits(time), group
end

-- A group's bound falls for a job that has already waited, and rises as its first jobs leave.
function save_bounds()
  local raised, lowered, has_priorities = {}, {}, nil
  for _, limiter in ipairs(limiter_list) do
    local pending, listed = limiter.r.pending, limiter.listed_pending
    if not pending then
      if listed then defer('ZREM', K.waiting, limiter.group) end
    elseif limiter.since then
      add_bound(lowered, limiter.since, limiter.group)
    elseif limiter.has_lost and not limiter.r.throttled then
      if has_priorities == nil then has_priorities = read('EXISTS', GROUP_ORDER) == 1 end
      local _, id = (has_priorities and first_made or next_of)(limiter)
      add_bound(raised, math.min(minted_at(id), now), limiter.group)
    end
  end
  for rule, bounds in pairs({GT = raised, LT = lowered}) do
    for n = 1, #bounds, 4000 do
      call('ZADD', K.waiting, rule, unpack(bounds, n, math.min(n + 3999, #bounds)))
    end
  end
end

-- Release 0.1.0 empties a group and leaves its bound, and fills one and gives it none.
function check_bounds()
  local groups = call('ZRANGE', K.waiting, '0', digits(BATCH - 1))
  for n, packed in ipairs(groups[1] and call('HMGET', K.groups, unpack(groups)) or groups) do
    if not (packed and cmsgpack.unpack(packed).pending) then defer('ZREM', K.waiting, groups[n]) end
  end
  local count = call('ZCARD', K.backlog)
  if count == 0 or read('ZCARD', K.waiting) >= count then return end
  local first = math.floor(now / SAMPLE_EVERY) % math.ceil(count / BATCH) * BATCH
  for _, group in ipairs(call('ZRANGE', K.backlog, digits(first), digits(first + BATCH - 1))) do
    local _, id = first_made({key = group_key(group)})
    if id then call('ZADD', K.waiting, 'NX', digits(math.min(minted_at(id), now)), group) end
  end
end

function save_limiters()  -- Lazy
  save_bounds()
  for _, limiter in ipairs(limiter_list) do
    local r = limiter.r
    if Q.stepped then shift_limiter(r, Q.stepped) end
    local has_more = r.weight or r.max_pending
    if has_more or limiter.weighted then
      local weighted = has_more and cmsgpack.pack(r.weight, r.served, r.place, r.max_pending)
      if not weighted then
        Q.weighted = plus(Q.weighted, -1)
        defer('HDEL', K.data, '*' .. limiter.group)
      elseif weighted ~= limiter.weighted then
        if not limiter.weighted then Q.weighted = plus(Q.weighted, 1) end
        defer('HSET', K.data, '*' .. limiter.group, weighted)
      end
      limiter.weighted, r.weight, r.served, r.place, r.max_pending = weighted, nil, nil, nil, nil
    end
    local packed = (has_more or next(r)) and cmsgpack.pack(r)
    if packed and packed ~= limiter.packed then defer('HSET', K.groups, limiter.group, packed) end
    if r.pending and r.pending ~= limiter.listed_pending then
      defer('ZADD', K.backlog, digits(-r.pending), limiter.group)
    end
  end
  for _, limiter in ipairs(limiter_list) do
    local r = limiter.r
    if limiter.packed and not (limiter.weighted or next(r)) then
      defer('HDEL', K.groups, limiter.group)
    end
    if limiter.listed_pending and not r.pending then defer('ZREM', K.backlog, limiter.group) end
  end
end

function sweep()  -- Lazy
  for _ = 1, BATCH do
    if not Q.sweep then return end
    local from = Q.sweep == '' and '[\0\1' or '(' .. Q.sweep .. '\255\255'  -- Not the ungrouped.
    local member = read('ZRANGEBYLEX', K.grouped, from, '+', 'LIMIT', '0', '1')[1]
    Q.sweep = nil
    if member then
      local limiter = limiter_of((struct.unpack('>Hc0', member)))
      Q.sweep, limiter.r.rest = limiter.key, nil
      touch(limiter)
    end
  end
end

-- The limits of the queue and of each group. Their caps are stored where 0.1.0 does not look.
function queue_limits()
  local own, defaults = {max_pending = queue_cap}, {max_pending = Q.max_pending}
  for field, value in pairs(Q.own) do own[field] = value end
  for field, value in pairs(Q.defaults) do defaults[field] = value end
  return {own, defaults}
end

function set_cap(scope, cap)
  if scope == 'groups' then
    Q.max_pending = cap
  else
    queue_cap = cap
    defer(cap and 'HSET' or 'HDEL', K.meta, 'max_pending', cap and digits(cap))
  end
end

-- `changes` is a list of field and value; no value clears the field.
function change_limits(scope, changes, group, hold)
  local limiter = scope == 'group' and limiter_of(group)
  local r = limiter and limiter.r or scope == 'dead' and (Q.dead or {})
    or scope == 'queue' and Q.own or Q.defaults
  for _, change in ipairs(changes) do
    local is_cap = change[1] == 'max_pending' and not limiter
    if is_cap then set_cap(scope, change[2]) else r[change[1]] = change[2] end
  end
  if hold > 0 then r.held = math.max(r.held or 0, now + hold) end
  if limiter then
    r.rest = nil
    touch(limiter)
  elseif scope == 'groups' then
    Q.sweep = ''
    sweep()
  elseif scope == 'dead' then
    Q.dead = next(r) and r or nil
  end
  wake = true
end
