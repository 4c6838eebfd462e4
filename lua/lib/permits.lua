-- Claiming the jobs that need named limiters. The model's file says how that goes.
--
-- Only one function is shared, as a script has room for only so many. `batch.wanted` gets the
-- permits to ask for, each as a subqueue, a count, costs and a rank.
-- Uses: claiming, lifecycle, limits, request, rows, store, tuning, wait_lists

function take_with_permits(batch, answer)  -- Lazy
  local own = Q.own

  -- Have `sub.buffer` hold the ids and ranks of its first `count` jobs, as far as it has them.
  local function read_ahead(sub, count)
    local buffer = sub.buffer
    if buffer and #buffer - buffer.first + 1 >= math.min(count, sub.r.size) then return buffer end
    count = math.max(count, buffer and math.min(2 * #buffer, BATCH + 1) or 0)
    local members, ranks = members_from(K.grouped, sub.key, digits(count)), {}
    local at, unpack_tail = #sub.key + 1, struct.unpack
    buffer = {members = members, ranks = ranks, first = 1}
    for n = 1, #members do ranks[n], buffer[n] = unpack_tail('>I4c14', members[n], at) end
    if sub.r.has_costs then load_rows(buffer) end
    sub.buffer = buffer
    return buffer
  end

  local function drop_first(sub, count)
    local buffer = sub.buffer
    local members, first = buffer.members, buffer.first
    if count == 1 then
      defer('ZREM', K.grouped, members[first])
    else
      read('ZREMRANGEBYLEX', K.grouped, '[' .. members[first], '[' .. members[first + count - 1])
    end
    buffer.first = first + count
    shorten_subqueue(sub, count)
  end

  local function rules_for(sub)
    if sub.group == '' then return end
    local limiter = limiter_of(sub.group)
    return limiter, rules_of(limiter.r)
  end

  local function is_group_ready(id, limiter, concurrency, rate, ordered)
    local r = limiter.r
    if ordered and r.holder ~= id then return false end
    return is_below_limit(r, concurrency) and opens_at(r, rate) <= now
  end

  local function may_start()
    return not own.paused and opens_at(own, own.rate) <= now
  end

  -- Start the next job of a subqueue, or many if nothing limits them, and say how many.
  local function start_next(sub, most)
    local limiter, concurrency, rate, ordered = rules_for(sub)
    local buffer = read_ahead(sub, most)
    local id, limited = buffer[buffer.first], own.concurrency or own.rate or concurrency or rate
    if limiter and not is_group_ready(id, limiter, concurrency, rate, ordered) then return 0 end
    local last = math.min(buffer.first + most - 1, #buffer)
    load_rows(buffer)
    local count = limited and 0 or start_many(batch, buffer, buffer.first, last)
    if count > 0 then
      drop_first(sub, count)
      if limiter then count_active(sub.group, count) end
      return count
    end
    local job = load_job(id)
    if not job or (batch.permits[job.x.costs or ''] or 0) == 0
      or is_too_soon(batch, job, limited) or obstacle_of(batch, job, limiter, rate) then
      return 0
    end
    drop_first(sub, 1)
    start_limited(batch, job, limiter, concurrency, rate, ordered)
    return 1
  end

  local function use(name, jobs, costs)
    local sub, started = subqueue_named(name), 0
    if not sub.r.size then return end
    local turn, weight, shape = sub.r.turn, select(5, rules_for(sub)), sub.shape.r
    local stride = stride_of(sub, weight)
    batch.permits = {}
    for _, each in ipairs(costs) do
      batch.permits[each] = (batch.permits[each] or 0) + jobs / #costs
    end
    while started < jobs and sub.r.size and batch.count < batch.room and batch.size < BYTES do
      local count = may_start() and start_next(sub, jobs - started) or 0
      if count == 0 then break end
      started = started + count
    end
    batch.permits = nil
    if started == 0 or not shape.size then return end
    if sub.r.size then sub.r.turn = turn_after(sub, turn, stride, started) end
    shape.clock, subqueues.has_moved = math.max(shape.clock, turn), true
  end

  local function close(blocker, wait, stamp)
    local shape = stored_entry(shape_of(blocker))
    if not shape.r.size then return end
    if is_woken_since(stamp) then wait = math.min(wait, WAKE_AGAIN) end
    set_timer('l' .. blocker, now + wait)
    if blocker ~= shape.name then return set_timer('m' .. blocker, nil) end
    shape.r.closed = true
    if shape.r.offered then offer_shape(shape, false) end
  end

  -- The subqueues to visit: by rank, their shapes' order and turn.
  local line = {next = 1}

  local function enter_line(visit)
    local n = #line + 1
    while n > line.next do
      local other = line[n - 1]
      if other.rank < visit.rank or other.rank == visit.rank and (other.order < visit.order
        or other.order == visit.order and other.turn <= visit.turn) then
        break
      end
      n = n - 1
    end
    table.insert(line, n, visit)
  end

  local function fill_line(visits)
    for order, shape in ipairs(read('ZRANGE', K.shapes, '0', digits(MAX_SHAPES - 1))) do
      local names, ranks, turns = first_on('s' .. shape, visits)
      if #names == visits then batch.has_throttled = true end
      if #names == 0 then offer_shape(stored_entry(shape), false) end
      for n, name in ipairs(names) do
        enter_line({name = name, rank = ranks[n], order = order, turn = turns[n], named = 0})
      end
    end
  end

  -- How many jobs a subqueue's keys, group and queue allow. It may go to sleep.
  local function allowance(sub, job, count)
    local limiter, concurrency, rate, ordered = rules_for(sub)
    if are_keys_closed(sub) then return 0, move_subqueue(sub, 'k' .. sub.needs) end
    if ordered and limiter.r.holder ~= job.id then  -- It came before the order did.
      leave(job)
      batch.has_throttled = true
      return 0, enter(job, PENDING, job.at)
    end
    local is_ready = not limiter or is_group_ready(job.id, limiter, concurrency, rate, ordered)
    local obstacle = not is_ready and 'group' or obstacle_of(batch, job, limiter, rate)
    if obstacle == 'group' then
      move_subqueue(sub, 'g' .. sub.group)
      limiter.r.has_sleepers = true
      touch(limiter)
    elseif obstacle then
      batch.has_throttled = true
    end
    if obstacle then return 0 end
    local most = math.floor(unspent(own, own.rate) / (job.x.cost or 1))
    if not (concurrency or rate) then return most end
    -- Its other jobs compete for the same room, so the better of the two goes first.
    local r = limiter.r
    if r.pending ~= r.throttled and not ordered then
      local rank, id = next_of(limiter)
      if rank < rank_of(job) or (rank == rank_of(job) and is_lower(id, job.id)) then return 0 end
    end
    local room = math.floor(unspent(r, rate) / (job.x.cost or 1))
    room = math.min(room, (concurrency or FOREVER) - (r.active or 0))
    local slots, asked = batch.want - batch.count - count, batch.asked[sub.group] or 0
    batch.has_throttled, batch.asked[sub.group] = batch.has_throttled or slots < room, asked
    return math.min(most, room - asked, slots)
  end

  -- Give a visit its `most`, unless its subqueue's first job is not what the line took it for.
  local function prepare(visit, sub, count, length)
    visit.most = 0
    if not sub.r.size then return end
    local buffer = read_ahead(sub, length + 1)
    local id, rank = buffer[buffer.first], buffer.ranks[buffer.first] - RANK_BIAS
    local job = load_job(id)
    if rank ~= visit.rank then
      visit.rank, sub.r.rank, subqueues.has_moved = rank, rank, true
      enter_line(visit)
    elseif job then
      visit.most = allowance(sub, job, count)
    else
      drop_first(sub, 1)
      forget_missing(id, PENDING)
      batch.has_throttled = true
    end
  end

  -- Those of each of some jobs, or one for them all.
  local function costs_of(sub, first, count)
    local costs, do_differ = {}, false
    for n = 1, sub.r.has_costs and count or 0 do
      local id = sub.buffer[first + n - 1]
      local row = decoded[id] and current_row(id) or stored_row(id)
      costs[n] = row and peek_extras(row, select(5, struct.unpack(HEAD, row))).costs or ''
      do_differ = do_differ or costs[n] ~= costs[1]
    end
    return do_differ and costs or {costs[1] or ''}
  end

  -- In the order that they should start. Their turns are taken only if they do.
  local function next_jobs(free, visits)
    local wanted, count = {}, 0
    for _ = 1, visits do
      local visit = line[line.next]
      if not visit or count >= free then break end
      line.next = line.next + 1
      local sub, taken = subqueue_named(visit.name), 0
      local length = not line[line.next] and free or batch.prefetch > 0 and QUANTUM or 1
      length = math.min(length, free - count)
      if visit.named == 0 then prepare(visit, sub, count, length) end
      length = math.min(length, visit.most - visit.named)
      local buffer = length > 0 and read_ahead(sub, visit.named + length + 1)
      local first = buffer and buffer.first + visit.named
      while taken < length and buffer.ranks[first + taken] == visit.rank + RANK_BIAS do
        taken = taken + 1
      end
      if taken > 0 then
        wanted[#wanted + 1] = {sub.name, taken, costs_of(sub, first, taken), visit.rank}
      end
      count, visit.named = count + taken, visit.named + taken
      if batch.asked[sub.group] then batch.asked[sub.group] = batch.asked[sub.group] + taken end
      if buffer and buffer[first + taken] and visit.named < visit.most then
        local turn, weight = visit.turn, select(5, rules_for(sub))
        local stride = stride_of(sub, weight)
        visit.rank = buffer.ranks[first + taken] - RANK_BIAS
        visit.turn = turn_after(sub, turn, stride, taken)
        enter_line(visit)
      end
    end
    if line[line.next] then batch.has_throttled = true end
    return wanted
  end

  -- Claim the other jobs, but keep room for those of `wanted` that come before them.
  local function share_room(wanted, free, rivals, visits)
    -- At equal priority, room is shared as if each subqueue were one more group.
    local others = math.min(read('ZCARD', K.turns), visits) + read('EXISTS', K.pending)
    local due, total = (Q.share_left or 0) + free * rivals, batch.count + free
    local share, last_rank, room = math.floor(due / (rivals + others)), nil, nil
    Q.share_left = nonzero(due % (rivals + others))
    batch.room_at = function(rank)
      if rank == last_rank then return room end
      local ahead, equal = 0, 0
      for _, permit in ipairs(wanted) do
        if permit[4] < rank then ahead = ahead + permit[2] end
        if permit[4] == rank then equal = equal + permit[2] end
      end
      last_rank, room = rank, total - ahead - math.min(equal, share)
      return room
    end
    if others > 0 then take_unthrottled(batch) end
    local kept, left, moved = {}, total - batch.count, {}
    for _, permit in ipairs(wanted) do
      local jobs, shape = permit[2], subqueue_named(permit[1]).shape
      if left > 0 then
        kept[#kept + 1], permit[2] = permit, math.min(jobs, left)
        for n = #permit[3], left + 1, -1 do permit[3][n] = nil end
        if shape.r.offered and not moved[shape] then offer_shape(shape, true) end
        moved[shape] = true
      end
      left = left - jobs
    end
    batch.wanted, batch.has_throttled = kept, batch.has_throttled or left < 0
  end

  local permits, refusals, reopened, stamp = unpack(answer)
  for _, permit in ipairs(permits) do use(unpack(permit)) end
  for _, refusal in ipairs(refusals) do close(refusal[1], refusal[2], stamp) end
  reopen_all(reopened, stamp)
  review_touched()

  -- How many more jobs the worker and the queue's own limits have room for.
  local most = own.concurrency and batch.room or batch.want + (own.rate and 0 or batch.prefetch)
  local free = may_start() and math.min(most - batch.count, BATCH, unspent(own, own.rate)) or 0
  local visits = math.min(free + SPARE_VISITS, BATCH)
  batch.has_throttled, batch.asked = read('ZCARD', K.shapes) > (free > 0 and MAX_SHAPES or 0), {}
  if free > 0 then fill_line(visits) end
  local rivals = #line
  local wanted = next_jobs(free, visits)
  review_touched()
  if wanted[1] then share_room(wanted, free, rivals, visits) else take_unthrottled(batch) end
end
