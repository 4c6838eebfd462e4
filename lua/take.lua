#!lua flags=allow-oom
-- Report what a holder has of named limiters, and ask for more.
-- Fields: the holder; the number; the lease; its queue; holdings; asks; declarations; the grace;
--   the lag; whether it paces.
-- Reply: the model's `Taken`, with flat lists.
-- Uses: request, shared_limits, store, tuning

local holder_id, number, lease, queue, holdings, asks, declarations, grace, lag, paces = fields()
local refused, refusals, too_costly, had = {}, {}, {}, {}
local most_waiters = queue == '' and MAX_WAITERS / 2 or MAX_WAITERS

local function differ(a, b)
  return cmsgpack.pack(a or false) ~= cmsgpack.pack(b or false)
end

-- True if it replaced a limit that was in force.
local function declare_limiter(name, concurrency, rates)
  local limiter = load_shared(name)
  local r, has_replaced = limiter.r, false
  for field, value in pairs({concurrency = concurrency or false, rates = rates or false}) do
    if differ(value, r['declared_' .. field]) then
      has_replaced = has_replaced or (r.is_defined and differ(value, r[field]))
      r[field], r['declared_' .. field] = value or nil, value or nil
    end
  end
  r.is_defined = true
  apply_rules(limiter)
  return has_replaced
end

local function holding_of(limiter)
  for n, holder in ipairs(limiter.r.holders) do
    if holder.id == holder_id then return holder, n end
  end
  return {id = holder_id, number = 0, places = 0, reserved = 0}
end

local function hold(limiter, holder, position, places, reserved)
  local holders = limiter.r.holders
  limiter.places = limiter.places + places - holder.places
  limiter.reserved = limiter.reserved + reserved - holder.reserved
  holder.number, holder.places, holder.reserved = number, places, reserved
  holder.deadline = now + lease
  if places > 0 or reserved > 0 then
    holders[position or #holders + 1] = holder
  elseif position then
    table.remove(holders, position)
  end
end

local function waiter_in(limiter, me)
  for n, waiter in ipairs(limiter.r.waiters) do
    if is_same_waiter(waiter, me) then return waiter, n end
  end
end

local function report(id, places, reserved, started)
  local limiter = load_shared(id)
  local credit = math.min(limiter.r.credit or 0, started)
  limiter.r.credit = plus(limiter.r.credit, -credit)
  spend_shared(limiter, started - credit, 0)
  local holder, position = holding_of(limiter)
  if holder.number <= number then hold(limiter, holder, position, places, reserved) end
  if queue == '' then  -- It waits no longer. Its blocker is its own id.
    position = select(2, waiter_in(limiter, {queue = '', blocker = holder_id}))
    if position then table.remove(limiter.r.waiters, position) end
  end
end

-- A need is the waiter that the asker would be on one `limiter`, with its jobs' `costs` there.
local function total_cost(need, first, last)
  local costs, total = need.costs, 0
  if not costs[2] then return costs[1] * (last - first + 1) end
  for n = first, last do total = total + costs[n] end
  return total
end

-- How many of the first `jobs` cost no more than `most`: in all or, with `is_each`, each.
local function jobs_within(need, jobs, most, is_each)
  local costs, total = need.costs, 0
  if not costs[2] then
    return math.min(jobs, is_each and costs[1] <= most and jobs or math.floor(most / costs[1]))
  end
  for n = 1, jobs do
    total = is_each and costs[n] or total + costs[n]
    if total > most then return n - 1 end
  end
  return jobs
end

local function grant(need, jobs)
  local limiter, key = need.limiter, need.limiter.id .. '\n' .. need.blocker
  local cost, holder, position = total_cost(need, 1, jobs), holding_of(limiter)
  had[key] = {need.had[1] + jobs, need.had[2] + cost}
  local r, left = limiter.r, part_left(limiter)
  if left < FOREVER then
    local rate = limiter.rates[1]
    local is_last = rate and limiter.sums[1] + limiter.reserved + cost >= rate[1]
    r.part_ends = r.part_ends or now + math.floor(rate[2] / PARTS_PER_WINDOW / (is_last and 2 or 1))
    r.part_left = nonzero(math.max(left - cost, 0))
  end
  if queue ~= '' then
    hold(limiter, holder, position, holder.places + jobs, holder.reserved + cost)
  else
    spend_shared(limiter, cost, lag)
    hold(limiter, holder, position, limiter.concurrency and holder.places + jobs or 0, 0)
  end
  position = select(2, waiter_in(limiter, need))
  if position then table.remove(limiter.r.waiters, position) end
end

-- Fill in each need's ticket, and its room if the next job is the one at `first`.
-- One ticket holds for all its limiters, so no two waiters are each ahead of the other.
local function measure(needs, first)
  for _, need in ipairs(needs) do
    need.ticket, need.cost = nil, need.costs[first] or need.costs[1]
    for _, other in ipairs(needs) do
      local waiter = waiter_in(other.limiter, need)
      if waiter then need.ticket = math.min(need.ticket or FOREVER, waiter.ticket) end
    end
    need.ticket = need.ticket or limiter_clock.stamp
    need.had = had[need.limiter.id .. '\n' .. need.blocker] or {0, 0}
    need.by_places, need.by_rates = room_of(need.limiter, need, need.had[1], need.had[2])
    need.is_blocked = need.by_places == 0 or need.by_rates == 0
  end
end

local function close(blocker, wait)
  refused[blocker] = true
  refusals[#refusals + 1], refusals[#refusals + 2] = blocker, wait
end

-- When the asker is to ask again; when its rates and holds open; whether that is all it waits for.
local function forecast(parts, by_key)
  local again = now + (by_key and ASK_AGAIN_FOR_KEY or ASK_AGAIN_FOR_RATE)
  local opens, is_known, is_unsure = 0, true, queue == ''
  for _, need in ipairs(parts) do
    local limiter, r, deadline = need.limiter, need.limiter.r, nil
    for _, other in ipairs(rivals_of(limiter, need)) do
      deadline = math.min(deadline or FOREVER, other.deadline)
    end
    if need.by_rates == 0 then opens = math.max(opens, shared_opens_at(limiter, need)) end
    if r.paused or (need.by_places == 0 and not r.held) then
      is_known, is_unsure = false, is_unsure or deadline or not by_key
      for _, holder in ipairs(r.holders) do again = math.min(again, end_of(holder)) end
    end
    local is_full = limiter.places >= (limiter.concurrency or FOREVER)
    local is_soon = need.by_places > 0 and part_of(limiter) < FOREVER  -- Paced turns are.
    if deadline and need.is_blocked and not (is_full or r.paused or is_soon) then
      -- What is set aside for them is free if they do not come for it.
      again = math.min(again, math.max(deadline, opens_alone_at(limiter, need.cost)))
    end
    is_unsure = is_unsure or #r.waiters >= most_waiters
  end
  if is_unsure then again = math.min(again, now + ASK_AGAIN) end
  return is_known and math.min(again, nonzero(opens) or now + PATIENCE) or again, opens, is_known
end

-- A job that waits for its own key asks nothing of the limiters that others share. One that
-- waits for those keeps the turn that it had for a key, or it might never have both.
local function refuse(needs, first, last)
  local parts, by_key = {}, false
  measure(needs, first)
  for _, need in ipairs(needs) do by_key = by_key or (need.is_keyed and need.is_blocked) end
  for _, need in ipairs(needs) do
    if need.is_keyed == by_key then parts[#parts + 1] = need end
  end
  local told, opens, is_known = forecast(parts, by_key)
  for _, need in ipairs(by_key and parts or needs) do
    local waiters, rates = need.limiter.r.waiters, need.limiter.rates
    local _, position = waiter_in(need.limiter, need)
    local me = {
      queue = queue, blocker = need.blocker, rank = need.rank, ticket = need.ticket,
      cost = need.cost, places = 1, demand = 0, since = 0, told = 0, deadline = told + PATIENCE,
    }
    if need.is_blocked then
      me.places, me.demand, me.told = last - first + 1, total_cost(need, first, last), told
    elseif is_known then  -- It keeps room for one job here, from when that could matter.
      local longest = math.max(SECOND, rates[1] and rates[#rates][2] or 0)
      me.demand, me.since = need.cost, math.max(opens - longest, 0)
    end
    if position then table.remove(waiters, position) end
    if (need.is_blocked or position) and #waiters < most_waiters then waiters[#waiters + 1] = me end
  end
  close(parts[1].blocker, told - now)
end

-- Its name is stopped, for every key. A queue is listed there, to be woken.
local function refuse_all(need, shape)
  local base = need.limiter.base
  local told = math.min(base.r.held or FOREVER, now + ASK_AGAIN)
  close(shape, told - now)
  local jobs = need.is_keyed and 0 or 1  -- A key takes nothing from its name's budget.
  local me = {
    queue = queue, blocker = shape, rank = need.rank, cost = jobs == 1 and need.costs[1] or 1,
    places = jobs, demand = jobs * need.costs[1], since = 0, told = told,
    deadline = told + PATIENCE,
  }
  local waiters, old, position = base.r.waiters, waiter_in(base, me)
  me.ticket = old and old.ticket or limiter_clock.stamp
  if position then table.remove(waiters, position) end
  if queue ~= '' and #waiters < MAX_WAITERS then waiters[#waiters + 1] = me end
end

-- After a refusal, a blocker's later asks get nothing.
local function answer(position, ids, costs, wanted, rank, shape, with_keys)
  local needs = {}
  for n, id in ipairs(ids) do
    local limiter = load_shared(id)
    local is_keyed = limiter.base ~= limiter
    needs[n] = {
      limiter = limiter, is_keyed = is_keyed, queue = queue, rank = rank, costs = costs[n],
      blocker = is_keyed and with_keys or shape,
    }
  end
  if refused[shape] or refused[with_keys] then
    for _, need in ipairs(needs) do
      local waiter = refused[need.blocker] and waiter_in(need.limiter, need)
      if waiter and waiter.told > 0 then
        waiter.places = waiter.places + wanted
        waiter.demand = waiter.demand + total_cost(need, 1, wanted)
      end
    end
    return 0
  end
  for _, need in ipairs(needs) do
    local base = need.limiter.base.r
    if base.paused or base.held or not base.is_defined then
      refuse_all(need, shape)
      return 0
    end
  end
  for _, need in ipairs(needs) do  -- Only up to a job that can never start.
    local most = FOREVER
    for _, rate in ipairs(need.limiter.rates) do most = math.min(most, rate[1]) end
    wanted = jobs_within(need, wanted, most, true)
    if wanted == 0 then
      too_costly[#too_costly + 1] = {position - 1, need.limiter.id, most}
      return 0
    end
  end
  local jobs = wanted
  measure(needs, 1)
  for _, need in ipairs(needs) do
    jobs = jobs_within(need, math.min(jobs, need.by_places), need.by_rates)
  end
  for _, need in ipairs(jobs > 0 and needs or {}) do grant(need, jobs) end
  if jobs < wanted then refuse(needs, jobs + 1, wanted) end
  return jobs
end

return writing_limiters(function()
  local granted, unknown, replaced, has_places, window = {}, {}, {}, false, FOREVER
  is_pacing = paces
  open_limiters(grace)
  for _, each in ipairs(declarations) do
    if declare_limiter(each[1], each[2], each[3]) then replaced[#replaced + 1] = each[1] end
  end
  for _, holding in ipairs(holdings) do report(unpack(holding)) end
  for n, ask in ipairs(asks) do
    granted[n] = answer(n, unpack(ask))
    for _, id in ipairs(ask[1]) do
      local limiter = loaded_limiters[id]
      local base = limiter.base
      if not (base.r.is_defined or base.is_listed) then
        base.is_listed, unknown[#unknown + 1] = true, base.id
      end
      has_places = has_places or limiter.concurrency ~= nil
      if limiter.rates[1] then window = math.min(window, limiter.rates[1][2]) end
    end
  end
  local most = digits(TIDIED_LIMITERS + #loaded_limiters)
  for _, id in ipairs(call('ZRANGEBYSCORE', K.timers, '-inf', digits(now), 'LIMIT', '0', most)) do
    load_shared(id)
  end
  window = window % FOREVER
  return {granted, refusals, too_costly, unknown, replaced, has_places, window, save_shared(), now}
end)
