-- Where pending jobs wait when they need named limiters. The model's file says what the words mean.
--
-- The hash `subqueues` has three kinds of field, which are cached as entries with a record `r`:
--   a subqueue's name             its place, rank, turn and size; whether any job had costs
--   a shape                       its clock and size; whether it is closed, and whether offered
--   a tab, a shape, a tab, group  how many of that group's subqueues are ready: a size
-- A member of `wait_lists` is a list's name after its length, a rank, a turn and a subqueue.
-- Uses: limits, request, store, tuning

subqueues = false  -- The cache, once it is used.

function stored_entry(field)
  subqueues = subqueues or {list = {}, by_field = {}}
  local entry = subqueues.by_field[field]
  if entry then return entry end
  local packed = call('HGET', K.subqueues, field)
  local r = packed and cmsgpack.unpack(packed) or {}
  entry = {name = field, r = r, packed = packed, place = r.place, rank = r.rank, turn = r.turn}
  subqueues.by_field[field], subqueues.list[#subqueues.list + 1] = entry, entry
  return entry
end

-- How its members of `grouped` begin.
function subqueue_key(needs, group)  -- Inline
  return group_key(group) .. '\255' .. needs .. '\t'
end

-- The list and the subqueue in a member of `wait_lists`.
function unpack_listed(member)
  local place, _, _, at = struct.unpack('>Hc0I4I7', member)
  return place, string.sub(member, at)
end

function shape_of(needs)
  local names, keys = string.match(needs, '^([^\n]*)\n(.*)$')
  if not keys then return needs end
  local marks = cjson.decode(keys)
  for n, key in ipairs(marks) do marks[n] = key == cjson.null and '?' or '*' end
  return names .. ' ' .. table.concat(marks)
end

function subqueue_named(name)
  local sub = stored_entry(name)
  if not sub.needs then
    sub.needs, sub.group = string.match(name, '^([^\t]*)\t(.*)$')
    sub.shape = stored_entry(shape_of(sub.needs))
    sub.ready, sub.key = 's' .. sub.shape.name, subqueue_key(sub.needs, sub.group)
    if sub.needs ~= sub.shape.name then
      sub.siblings = stored_entry('\t' .. sub.shape.name .. '\t' .. sub.group).r
    end
  end
  return sub
end

-- Write the entries, and make the lists agree. Removals go first, to be one call.
function save_subqueues()  -- Lazy
  local function member(entry, at)
    local place = at.place
    return group_key(place) .. struct.pack('>I4I7', at.rank + RANK_BIAS, at.turn) .. entry.name
  end
  for _, entry in ipairs(subqueues.list) do
    local r = entry.r
    entry.has_moved = entry.place ~= r.place or entry.rank ~= r.rank or entry.turn ~= r.turn
    if entry.has_moved and entry.place then defer('ZREM', K.wait_lists, member(entry, entry)) end
    if entry.packed and not r.size then defer('HDEL', K.subqueues, entry.name) end
  end
  for _, entry in ipairs(subqueues.list) do
    local r = entry.r
    local packed = r.size and cmsgpack.pack(r)
    if entry.has_moved and r.place then defer('ZADD', K.wait_lists, '0', member(entry, r)) end
    if packed and packed ~= entry.packed then defer('HSET', K.subqueues, entry.name, packed) end
    entry.packed, entry.place, entry.rank, entry.turn = packed, r.place, r.rank, r.turn
  end
  subqueues.has_moved = false
end

-- The names, ranks and turns of the first subqueues on a list.
function first_on(place, count)
  if subqueues and subqueues.has_moved then save_subqueues() end
  local names, ranks, turns = members_from(K.wait_lists, group_key(place), digits(count)), {}, {}
  for n, member in ipairs(names) do
    local rank, turn, at = struct.unpack('>I4I7', member, #place + 3)
    names[n], ranks[n], turns[n] = string.sub(member, at), rank - RANK_BIAS, turn
  end
  return names, ranks, turns
end

-- A group's subqueues share its turns, so more keys do not get it more of them.
function stride_of(sub, weight)  -- Inline
  return math.floor(STRIDE * (sub.siblings and sub.siblings.size or 1) / (weight or 1))
end

-- One that was asleep, or outranked, catches up by only so many turns.
function turn_after(sub, turn, stride, jobs)  -- Inline
  return math.max(turn, sub.shape.r.clock - MAX_LAG * STRIDE) + stride * jobs
end

-- Put a shape at the back of the open ones or, with `false`, take it out.
function offer_shape(shape, is_offered)
  shape.r.offered = is_offered or nil
  if not is_offered then return defer('ZREM', K.shapes, shape.name) end
  Q.shape_turn = (Q.shape_turn or 0) + 1
  defer('ZADD', K.shapes, digits(Q.shape_turn), shape.name)
end

-- With no place, it is deleted.
function move_subqueue(sub, place)
  local r, shape = sub.r, sub.shape.r
  local change = (place == sub.ready and 1 or 0) - (r.place == sub.ready and 1 or 0)
  if sub.siblings then sub.siblings.size = plus(sub.siblings.size, change) end
  if not (r.place and place) then
    local added = place and 1 or -1
    shape.size, Q.subqueues = plus(shape.size, added), plus(Q.subqueues, added)
  end
  r.place, subqueues.has_moved = place, true
  if not shape.size then
    if shape.offered then offer_shape(sub.shape, false) end
    if shape.closed then set_timer('l' .. sub.shape.name, nil) end
    shape.clock, shape.closed = nil, nil
  elseif change > 0 and not (shape.closed or shape.offered) then
    offer_shape(sub.shape, true)
    wake = true
  end
end

-- Only the first few, as most would go back to sleep. True if more are left.
function wake_some(place)  -- Lazy
  local names = first_on(place, WOKEN_AT_ONCE + 1)
  for n = 1, math.min(#names, WOKEN_AT_ONCE) do
    local sub = subqueue_named(names[n])
    move_subqueue(sub, sub.ready)
  end
  return #names > WOKEN_AT_ONCE
end

function reopen(blocker)  -- Lazy
  set_timer('l' .. blocker, nil)
  local shape = not string.find(blocker, '\n') and stored_entry(blocker)
  if not shape then
    if wake_some('k' .. blocker) then set_timer('m' .. blocker, now + WAKE_AGAIN) end
  elseif shape.r.size and not shape.r.offered then
    shape.r.closed, wake = nil, true
    offer_shape(shape, true)
  end
end

function is_woken_since(stamp)  -- Inline
  return Q.woken_at and stamp < Q.woken_at and Q.woken_at < stamp + SECOND
end

function reopen_all(blockers, stamp)
  if blockers[1] and not is_woken_since(stamp) then Q.woken_at = stamp end
  for _, blocker in ipairs(blockers) do reopen(blocker) end
end

function are_keys_closed(sub)  -- Inline
  return sub.siblings and read('ZSCORE', K.timers, 'l' .. sub.needs)
end

-- False if the job has to wait for its group's order first.
function join_subqueue(id, x, rank, at)  -- Lazy
  local limiter, _, ordered, weight = x.group and limiter_of(x.group)
  if limiter then _, _, ordered, weight = rules_of(limiter.r) end
  if ordered and limiter.r.holder ~= id then return false end
  local sub = subqueue_named(x.needs .. '\t' .. (x.group or ''))
  local r, shape, old = sub.r, sub.shape, sub.r.size and sub.r.rank
  defer('ZADD', K.grouped, '0', sub.key .. pack_rank(rank) .. id)
  if limiter then count_throttled(limiter, 1, at) end
  r.size, r.rank, sub.buffer = plus(r.size, 1), math.min(old or rank, rank), nil
  subqueues.has_moved, r.has_costs = true, r.has_costs or x.costs and true
  if not old then
    move_subqueue(sub, sub.ready)
    shape.r.clock = shape.r.clock or 0
    r.turn = shape.r.clock + stride_of(sub, weight)
  end
  if rank < (old or 0) then  -- The refusal was of a job that may have cost more.
    if shape.r.closed then reopen(shape.name) end
    if are_keys_closed(sub) then reopen(sub.needs) end
  end
  return true
end

-- Its rank may now be too good. The next claim that looks at it sees to that.
function shorten_subqueue(sub, count)
  sub.r.size = plus(sub.r.size, -count)
  if sub.group ~= '' then count_throttled(limiter_of(sub.group), -count) end
  if sub.r.size then return end
  sub.r.has_costs = nil
  move_subqueue(sub, nil)
end

-- False if the job is with its ordered group's others instead.
function leave_subqueue(id, x, rank)  -- Lazy
  local sub = subqueue_named(x.needs .. '\t' .. (x.group or ''))
  if read('ZREM', K.grouped, sub.key .. pack_rank(rank) .. id) == 0 then return false end
  sub.buffer = nil
  shorten_subqueue(sub, 1)
  return true
end
