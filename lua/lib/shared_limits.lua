-- Named limiters: their records, their room, and who waits for it.
--
-- A loaded limiter wraps its stored record `r`, and has the limits that are in force for it.
-- `r.holders` and `r.waiters` are lists of maps. `r.logs` has a map for each window, with its
-- `window` and its `spent`. These scripts set `now` to a clock that never goes back.
-- Uses: limits, request, store, tuning

loaded_limiters = {}  -- By id, and as a list.
limiter_clock = false
is_pacing = false  -- The caller may have a rate given out in parts.

function open_limiters(grace)
  local packed = call('HGET', K.meta, 'clock')
  local clock = packed and cmsgpack.unpack(packed)
    or {latest = 0, stepped = 0, stamp = 0, heard = 0, grace_from = 0, grace_until = 0}
  local time = math.max(now + clock.stepped, clock.latest)
  clock.latest, clock.stepped, clock.stamp = time, time - now, math.max(clock.stamp + 1, time)
  now, limiter_clock = time, clock
  if not grace then return end
  -- After a silence, holders may have been unable to renew: they get time to.
  local silence = now - clock.heard
  if silence > SHORT_OUTAGE and now >= clock.grace_until then
    if silence <= OUTAGE then grace = math.min(grace, silence) end
    clock.grace_from, clock.grace_until = clock.heard, now + grace
  end
  clock.heard = now
end

function end_of(holder)
  if holder.deadline <= limiter_clock.grace_from then return holder.deadline end
  return math.max(holder.deadline, limiter_clock.grace_until)
end

function total_spent(log)
  local spent, total = log.spent or log, 0
  for n = 2, #spent, 2 do total = total + spent[n] end
  return total
end

-- A new window starts from the log that covers it best, so that nothing is forgotten.
function apply_rules(limiter)
  local r, base = limiter.r, limiter.base.r
  local old, logs, sums = r.logs or {}, {}, {}
  limiter.concurrency = r.concurrency or base.concurrency
  limiter.rates = r.rates or base.rates or {}
  for n, rate in ipairs(limiter.rates) do
    local covering
    for _, log in ipairs(old) do
      if not covering or covering.window < rate[2] then covering = log end
    end
    logs[n] = {window = rate[2], spent = covering and {unpack(covering.spent or {})}}
    expire_spent(logs[n], rate)
    sums[n] = total_spent(logs[n])
  end
  r.logs, limiter.sums = logs, sums
end

function spend_shared(limiter, cost, lag)
  for n, rate in ipairs(cost > 0 and limiter.rates or {}) do
    spend(limiter.r.logs[n], rate, cost, lag)
    limiter.sums[n] = limiter.sums[n] + cost
  end
end

function load_shared(id)
  local limiter = loaded_limiters[id]
  if limiter then return limiter end
  local name = string.match(id, '^([^ ]*) ')
  local base, packed = name and load_shared(name), call('HGET', K.limiters, id)
  local r, holders, waiters = packed and cmsgpack.unpack(packed) or {}, {}, {}
  limiter = {id = id, r = r, packed = packed, places = 0, reserved = 0}
  limiter.base = base or limiter
  loaded_limiters[id], loaded_limiters[#loaded_limiters + 1] = limiter, limiter
  if r.held and r.held <= now then r.held = nil end
  if r.part_ends and r.part_ends <= now then r.part_ends, r.part_left = nil, nil end
  apply_rules(limiter)
  for _, holder in ipairs(r.holders or holders) do
    if end_of(holder) <= limiter_clock.heard then  -- It may have started its jobs.
      spend_shared(limiter, holder.reserved, 0)
    else
      holders[#holders + 1] = holder
      limiter.places = limiter.places + holder.places
      limiter.reserved = limiter.reserved + holder.reserved
    end
  end
  for _, waiter in ipairs(r.waiters or waiters) do
    if waiter.deadline > now then waiters[#waiters + 1] = waiter end
  end
  r.holders, r.waiters = holders, waiters
  limiter.may_pace = is_pacing and not base and waiters[1]
  return limiter
end

-- How much cost one part has, if it is paced.
function part_of(limiter)
  local rate = limiter.may_pace and limiter.rates[1]
  local is_paced = rate and SHORTEST_PACED <= rate[2] and rate[2] <= LONGEST_PACED
  return is_paced and rate[1] <= MOST_PACED and math.ceil(rate[1] / PACED_PARTS) or FOREVER
end

function part_left(limiter)
  return limiter.r.part_ends and (limiter.r.part_left or 0) or part_of(limiter)
end

-- One that needs two limiters might never find a part open in both.
function part_left_for(limiter, me)
  return now < me.ticket + LONGEST_PACED and part_left(limiter) or FOREVER
end

function is_same_waiter(a, b)  -- Inline
  return a.queue == b.queue and a.blocker == b.blocker
end

-- The other waiters that have room set aside.
function rivals_of(limiter, me)
  local rivals = {}
  for _, other in ipairs(limiter.r.waiters) do
    if other.since <= now and not is_same_waiter(other, me)
      and not (other.queue == me.queue and other.rank > me.rank) then
      rivals[#rivals + 1] = other
    end
  end
  return rivals
end

-- An equal share; and how much is set aside for the waiters ahead, and for those behind.
function set_aside(limiter, me, capacity, is_rate)
  if not limiter.r.waiters[1] then return capacity, 0, 0 end
  local rivals, ahead, behind = rivals_of(limiter, me), 0, 0
  local share = math.max(math.floor(capacity / (#rivals + 1)), 1)
  if is_rate then share = math.min(share, part_of(limiter)) end
  for _, other in ipairs(rivals) do
    local demand = is_rate and other.demand or other.places
    local part = math.min(demand, math.max(share, is_rate and other.cost or 1))
    if other.queue == me.queue and other.rank < me.rank then
      ahead = ahead + demand
    elseif other.ticket < me.ticket then
      ahead = ahead + part
    else
      behind = behind + part
    end
  end
  return share, ahead, behind
end

function allowance_of(limiter, me, capacity, used, is_rate, had)
  local share, ahead, behind = set_aside(limiter, me, capacity, is_rate)
  local first, free = is_rate and me.cost or 1, capacity - used - ahead
  return math.max(math.min(free, math.max(share, first) - had), free - behind, 0)
end

-- How many places and how much cost it allows one that has just had some of each. The cost is 0
-- if it is too little for the first job.
function room_of(limiter, me, had_places, had_cost)
  if limiter.r.paused or limiter.r.held or not limiter.base.r.is_defined then return 0, 0 end
  local places, cost = FOREVER, part_left_for(limiter, me)
  if cost > 0 and cost < FOREVER then cost = cost + me.cost - 1 end  -- The last may overdraw it.
  if limiter.concurrency then
    places = allowance_of(limiter, me, limiter.concurrency, limiter.places, false, had_places)
  end
  for n, rate in ipairs(limiter.rates) do
    local used = limiter.sums[n] + limiter.reserved
    cost = math.min(cost, allowance_of(limiter, me, rate[1], used, true, had_cost))
  end
  return places, cost >= me.cost and cost or 0
end

-- When its hold and its rates should let a job start. Reserved cost counts as from now.
function shared_opens_at(limiter, me)
  local time = limiter.r.held or 0
  if part_left_for(limiter, me) == 0 then time = math.max(time, limiter.r.part_ends) end
  for n, rate in ipairs(limiter.rates) do
    local wanted = me.cost + select(2, set_aside(limiter, me, rate[1], true))
    if limiter.sums[n] + limiter.reserved + wanted > rate[1] then
      local spent = {unpack(limiter.r.logs[n].spent or {})}
      spent[#spent + 1], spent[#spent + 2] = now, limiter.reserved
      local fits = fits_at({spent = spent}, rate, math.min(wanted, rate[1]))
      time = math.max(time, fits > 0 and fits or now + rate[2])
    end
  end
  return time
end

-- The same, for one that is ahead of every waiter.
function opens_alone_at(limiter, cost)
  return shared_opens_at(limiter, {queue = '', blocker = '', rank = 0, ticket = 0, cost = cost})
end

-- Leave out of its record what is empty, and say when the rest will have run out.
function compact_shared(limiter)
  local r, logs = limiter.r, {}
  local last = math.max(r.held or 0, r.part_ends or 0)
  for _, waiter in ipairs(r.waiters) do last = math.max(last, waiter.deadline) end
  for _, holder in ipairs(r.holders) do last = math.max(last, end_of(holder)) end
  for _, log in ipairs(r.logs) do
    if log.spent then
      logs[#logs + 1], last = log, math.max(last, log.spent[#log.spent - 1] + log.window)
    end
  end
  r.logs, r.holders, r.waiters = logs[1] and logs, r.holders[1] and r.holders,
    r.waiters[1] and r.waiters
  if limiter.reserved == 0 then r.credit = nil end
  return last
end

-- Gives the stamp, and a flat list of the queues and blockers to wake.
function save_shared()
  local woken, ends, unused = {}, {}, {}
  for n, limiter in ipairs(loaded_limiters) do
    for _, waiter in ipairs(limiter.r.waiters) do
      if waiter.queue ~= '' and waiter.told > now
        and math.min(room_of(limiter, waiter, 0, 0)) > 0 then
        waiter.told, waiter.deadline = 0, now + PATIENCE
        woken[#woken + 1], woken[#woken + 2] = waiter.queue, waiter.blocker
      end
    end
    ends[n] = compact_shared(limiter)
  end
  for n, limiter in ipairs(loaded_limiters) do
    local id, packed = limiter.id, next(limiter.r) and cmsgpack.pack(limiter.r)
    local entry = (limiter.base == limiter and '0' or '1') .. id
    if packed and packed ~= limiter.packed then defer('HSET', K.limiters, id, packed) end
    if packed and not limiter.packed then defer('ZADD', K.ids, '0', entry) end
    if ends[n] > 0 then set_timer(id, ends[n]) end
    if limiter.packed and ends[n] == 0 then unused[#unused + 1] = {id, not packed and entry} end
  end
  for _, pair in ipairs(unused) do  -- After the additions, so that each kind is one call.
    set_timer(pair[1], nil)
    if pair[2] then
      defer('HDEL', K.limiters, pair[1])
      defer('ZREM', K.ids, pair[2])
    end
  end
  flush_all()
  call('HSET', K.meta, 'format', FORMAT, 'clock', cmsgpack.pack(limiter_clock))
  return {limiter_clock.stamp, woken}
end

-- Like `writing`. The limiters' keys belong to no queue, so they need no number.
function writing_limiters(transition)
  queue_number = 0
  return once(function() return pack_reply(transition(fields())) end)
end
