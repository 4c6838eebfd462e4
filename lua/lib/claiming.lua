-- Choosing the next jobs: the highest priority first, and groups in turn within it.
--
-- `batch` is one claim: what was asked for, and the ids, tokens, rows and bytes taken so far.
-- Uses: faults, history, lifecycle, limits, permits, request, rows, store, tuning

function is_open(batch)
  local own = Q.own
  flush(K.pending)
  flush(K.turns)
  if own.paused then return false end
  if not batch.has_throttled and call('EXISTS', K.pending, K.turns) == 0 then return false end
  return not own.concurrency or read('ZCARD', K.active) < own.concurrency
end

-- Lease jobs from `ids`, from position `first` on, and say how many. It stops at one that is
-- missing, must start at once, or needs a permit that `batch.permits` lacks for its costs.
-- A lease changes only a row's head, so none is decoded.
function start_many(batch, ids, first, last)
  local count, size, waited, time = batch.count, batch.size, 0, now
  local taken_ids, tokens, taken_rows, waits = batch.ids, batch.tokens, batch.rows, batch.waits
  local unpack_head, sub, prefix, prefix_attempts = struct.unpack, string.sub, nil, nil
  for n = first, math.min(last, first + batch.room - count - 1) do
    local id = ids[n]
    local row = decoded[id] and current_row(id) or rows[id] or stored_row(id)
    if not row or size >= BYTES then break end
    local _, attempts, since, _, extras_size = unpack_head(HEAD, row)
    if extras_size > 0 then
      local x = peek_extras(row, extras_size)
      if x.expires or x.latest then break end
      if x.needs then
        local permits, costs = batch.permits, x.costs or ''
        if not permits or (permits[costs] or 0) == 0 then break end
        permits[costs] = permits[costs] - 1
      end
      if x.payload_size then
        size = size + x.payload_size
        list_payload(batch.bodies, id, x)
      end
    end
    if attempts ~= prefix_attempts then
      prefix, prefix_attempts = struct.pack(LEASE_HEAD, ACTIVE, attempts + 1, time), attempts
    end
    row = prefix .. sub(row, LEASE_HEAD_SIZE + 1)
    if decoded[id] then decoded[id] = nil end
    count, size, rows[id] = count + 1, size + #row - HEAD_SIZE - extras_size, row
    taken_ids[count], tokens[count], taken_rows[count] = id, attempts + 1, row
    local wait = since < time and time - since or 0
    if waits then waits[count] = wait end
    waited = waited + wait - wait % 1000
  end
  local started = count - batch.count
  batch.count, batch.size = count, size
  add_total('claimed', started)
  Q.waited = Q.waited + waited / 1000
  return started
end

function must_start_at_once(job)
  return job.x.expires or job.x.latest
end

function start(batch, job)
  if must_start_at_once(job) then batch.costly = true end
  if job.x.expires then job.x.start_by = {job.attempts + 1, job.x.expires} end
  stop_expiry(job)
  if job.x.latest then
    free_key(job)
    job.x.unique, job.x.latest = nil, nil
  end
  save(job)
  start_many(batch, {job.id}, 1, 1)
end

function save_claimed(batch)
  if batch.count == 0 then return end
  local ids, taken_rows, deadline, new_rows, leases = batch.ids, batch.rows, batch.deadline, {}, {}
  for n = 1, batch.count do
    local id = ids[n]
    new_rows[n * 2 - 1], leases[n * 2 - 1] = id, deadline
    new_rows[n * 2], leases[n * 2] = taken_rows[n], id
  end
  call('HSET', K.rows, unpack(new_rows))
  read('ZADD', K.active, unpack(leases))
end

-- For a job that `start_many` stopped at. Says whether it has left the pending jobs.
function pass_unusual(batch, id)  -- Lazy
  local job = load_job(id)
  if job and batch.count >= batch.want then return false end
  if job then start(batch, job) else forget_missing(id, PENDING) end
  return true
end

-- The usual claim: no group has a turn, and the queue has no rate.
function take_ungrouped(batch)
  local ids, passed = read('ZRANGE', K.pending, '0', digits(batch.room - batch.count - 1)), 0
  local count = batch.count
  load_rows(ids)
  while true do
    passed = passed + start_many(batch, ids, passed + 1, #ids)
    if passed == #ids or batch.size >= BYTES then break end
    if not pass_unusual(batch, ids[passed + 1]) then break end
    passed = passed + 1
  end
  if passed > 0 then call('ZREMRANGEBYRANK', K.pending, '0', digits(passed - 1)) end
  -- An idle group with turns left keeps its place, which is now ahead of these jobs'.
  if batch.count > count then Q.turn, Q.ungrouped_turn = Q.turn + 1, Q.turn + 1 end
end

-- Put a group into the rotation behind those of its rank that have waited longer.
function join_rotation(rotation, entry)
  local low, high = rotation.next, #rotation + 1
  local middle = high - 1  -- It usually belongs at the back.
  while low < high do
    local other = rotation[middle]
    if other.rank < entry.rank or (other.rank == entry.rank and other.turn < entry.turn) then
      low = middle + 1
    else
      high = middle
    end
    middle = math.floor((low + high) / 2)
  end
  table.insert(rotation, low, entry)
end

-- The groups in turn order. It reads the records and first rows of the likely ones in bulk.
function build_rotation(batch, turns, ungrouped)
  local rotation, groups, ids, expected = {next = 1}, {}, {}, 0
  for n = 1, #turns / 2 do
    local member = turns[n * 2 - 1]
    groups[n] = string.sub(member, 8)
    rotation[n] = {group = groups[n], rank = turns[n * 2] + 0, turn = struct.unpack('>I7', member)}
  end
  local room = batch.room - batch.count
  local share = math.max(math.ceil(room / math.max(#rotation, 1)), batch.quantum)
  local most = math.min(#groups, room)
  local records = most > 0 and call('HMGET', K.groups, unpack(groups, 1, most))
  for n, packed in ipairs(records or groups) do
    if expected >= room then break end
    local limiter = limiters[groups[n]] or cache_limiter(groups[n], packed)
    local concurrency, _, ordered, weight = rules_of(limiter.r)
    local due = weight and math.max(share, math.min(weight * batch.quantum, room)) or share
    local count = math.min(due, unthrottled(limiter.r), concurrency or due)
    expected = expected + count
    if not ordered then
      fill_buffer(limiter, count + 1)
      for m = 1, count do ids[#ids + 1] = string.sub(limiter.buffer[m], -14) end
    end
  end
  for n = 1, math.min(#ungrouped, share * 2), 2 do ids[#ids + 1] = ungrouped[n] end
  load_rows(ids)
  local rank = tonumber(ungrouped[2])
  if rank then join_rotation(rotation, {rank = rank, turn = Q.ungrouped_turn}) end
  return rotation
end

-- A turn of a group that has no limits: its next jobs of one rank. Gives how many.
function take_quantum(batch, limiter, rank)
  local ids, wanted = {}, math.min(batch.quantum, unthrottled(limiter.r))
  if #limiter.buffer - limiter.cursor + 1 < wanted then fill_buffer(limiter, wanted + 1) end
  local buffer, before = limiter.buffer, limiter.cursor - 1
  while wanted > 0 and unpack_member(buffer[before + wanted]) ~= rank do wanted = wanted - 1 end
  for n = 1, wanted do ids[n] = string.sub(buffer[before + n], -14) end
  local count = start_many(batch, ids, 1, #ids)
  leave_buffered(limiter, rank, ids, count)
  limiter.r.active = plus(limiter.r.active, count)
  return count
end

function take_ungrouped_quantum(batch, ungrouped, cursor)
  local ids = {}
  for n = cursor, cursor + batch.quantum * 2 - 1, 2 do
    if ungrouped[n + 1] ~= ungrouped[cursor + 1] then break end
    ids[#ids + 1] = ungrouped[n]
  end
  local count = start_many(batch, ids, 1, #ids)
  for n = 1, count do defer('ZREM', K.pending, ids[n]) end
  return count
end

function leave_pending(limiter, rank, id)
  if limiter then leave_group(limiter, rank, id) else defer('ZREM', K.pending, id) end
end

-- Whether the job would be prefetched, and may not be.
function is_too_soon(batch, job, limited)  -- Inline
  return batch.count >= batch.want and (limited or must_start_at_once(job))
end

-- Gives 'died' if it died of its cost, or 'group' or 'queue' if that one's rate keeps it back.
function obstacle_of(batch, job, limiter, rate)
  local own, cost = Q.own, job.x.cost or 1
  if (own.rate and cost > own.rate[1]) or (rate and cost > rate[1]) then
    leave(job)
    log_fault(job, 'its cost of ' .. digits(cost) .. ' is more than the rate limit ever allows', '')
    finish(job, DEAD)
    return 'died'
  end
  if rate and fits_at(limiter.r, rate, cost) > now then
    limiter.r.rest = fits_at(limiter.r, rate, cost)
    touch(limiter)
    return 'group'
  end
  if own.rate and fits_at(own, own.rate, cost) > now then
    batch.opens = fits_at(own, own.rate, cost)
    return 'queue'
  end
end

-- For a job that has left the pending ones: start it, and count it against its limits.
function start_limited(batch, job, limiter, concurrency, rate, ordered)
  local own, cost = Q.own, job.x.cost or 1
  if concurrency then
    defer('HSET', K.data, job.id .. 'g', limiter.group)
    job.x.noted = true
  end
  start(batch, job)
  if own.rate or rate then batch.costly = true end
  if own.rate then spend(own, own.rate, cost, batch.lag) end
  if rate then spend(limiter.r, rate, cost, batch.lag) end
  if ordered then limiter.r.holder = job.id end
  if limiter then count_active(limiter.group, 1) end
end

-- Deal with the next job of a group, or of the ungrouped jobs if there is no limiter.
-- Gives 'served' and how many, 'stop', or else 'dropped' or nothing if it did not start.
function serve(batch, limiter, rank, ungrouped, cursor)
  local own, r, id = Q.own, limiter and limiter.r, ungrouped[cursor]
  local concurrency, rate, ordered
  if limiter then
    concurrency, rate, ordered = rules_of(r)
    if not has_slot(r, concurrency, ordered) or opens_at(r, rate) > now then return end
    rank, id = next_of(limiter, ordered)
  end
  local limited = own.concurrency or own.rate or concurrency or rate
  if not limited then
    local count = limiter and take_quantum(batch, limiter, rank)
      or take_ungrouped_quantum(batch, ungrouped, cursor)
    if count > 0 then return 'served', count end
  end
  local job = load_job(id)
  if not job then
    leave_pending(limiter, rank, id)
    forget_missing(id, PENDING)
    return 'dropped'
  end
  if is_too_soon(batch, job, limited) then return 'stop' end
  if job.x.needs then  -- It takes its group's order, and only then waits for its limiters.
    leave(job)
    if ordered then r.holder = id end
    enter(job, PENDING, job.at)
    batch.has_throttled = true
    return 'dropped'
  end
  if limiter and batch.asked and batch.asked[limiter.group] then return 'served', 0 end
  local obstacle = obstacle_of(batch, job, limiter, rate)
  if obstacle then return obstacle == 'queue' and 'stop' or 'dropped' end
  leave_pending(limiter, rank, id)
  start_limited(batch, job, limiter, concurrency, rate, ordered)
  return 'served', 1
end

-- No more groups are visited than were read, so one that went to the back passes no unread one.
-- True if it made all its visits.
function visit_in_turn(batch, turns, visits)  -- Lazy
  local last = math.min(visits * batch.quantum, batch.room + visits)
  local ungrouped = read('ZRANGE', K.pending, '0', digits(last), 'WITHSCORES')
  local rotation, cursor = build_rotation(batch, turns, ungrouped), 1
  for _ = 1, visits do
    local entry = rotation[rotation.next]
    if entry and batch.room_at then batch.room = math.min(batch.room, batch.room_at(entry.rank)) end
    if not entry or batch.count >= batch.room or batch.size >= BYTES then return end
    if Q.own.rate and fits_at(Q.own, Q.own.rate, 1) > now then return end
    rotation.next = rotation.next + 1
    local limiter = entry.group and limiter_of(entry.group)
    local outcome, count = serve(batch, limiter, entry.rank, ungrouped, cursor)
    if outcome == 'stop' then return end
    if limiter then
      review(limiter, outcome == 'served')
      entry.rank, entry.turn = limiter.r.rank, limiter.r.turn
    else
      if outcome == 'served' then Q.turn, Q.ungrouped_turn = Q.turn + 1, Q.turn + 1 end
      cursor = cursor + 2 * (count or 1)
      entry.rank, entry.turn = tonumber(ungrouped[cursor + 1]), Q.ungrouped_turn
    end
    if entry.rank then join_rotation(rotation, entry) end
  end
  return true
end

-- Groups are read a page at a time, as with a quantum each, a few may fill the batch.
function take_in_turns(batch, groups)  -- Lazy
  local visits = math.min(batch.want + batch.prefetch + SPARE_VISITS, BATCH)
  local page = visits
  if batch.prefetch > 0 and math.min(visits, groups) >= MANY_GROUPS then
    batch.quantum, page = QUANTUM, math.ceil(batch.room / QUANTUM)
  end
  while visits > 0 and batch.count < batch.room do
    page = math.min(page, visits)
    index_limiters()
    local turns = read('ZRANGE', K.turns, '0', digits(page - 1), 'WITHSCORES')
    if #turns / 2 < page then page = visits end
    if not visit_in_turn(batch, turns, page) then break end
    visits, page = visits - page, page * 4
  end
  review_touched()
end

function take_unthrottled(batch)
  local own = Q.own
  if batch.count >= batch.room or own.paused or opens_at(own, own.rate) > now then return end
  local groups = absent[K.turns] and 0 or read('ZCARD', K.turns)
  if groups == 0 and not (own.rate or batch.room_at) then return take_ungrouped(batch) end
  take_in_turns(batch, groups)
end

function claim(want, prefetch, lease, lag, timed, answer)
  local own = Q.own
  local batch = {
    want = want, room = math.min(want + prefetch, BATCH), deadline = digits(now + lease), lag = lag,
    quantum = 1, ids = {}, tokens = {}, rows = {}, bodies = {}, count = 0, size = 0,
    waits = timed and {}, costly = false, prefetch = prefetch,
  }
  if own.concurrency then
    batch.room = math.min(batch.room, want, own.concurrency - read('ZCARD', K.active))
  end
  if answer and Q.subqueues then take_with_permits(batch, answer) else take_unthrottled(batch) end
  save_claimed(batch)
  batch.opens = batch.opens or opens_at(own, own.rate)
  return batch
end

function reply_with(status, ids, found, bodies, waits)
  attach('rows', found)
  if bodies[1] then attach_bodies(bodies) end
  return pack_reply({status, ids, waits or {}})
end

-- A resend gets those of its jobs that it still holds. Their leases start again, as nobody could
-- renew them.
function recall_claimed(memo)  -- Lazy
  local status, joined_ids, tokens, lease = cmsgpack.unpack(memo)
  local ids, held, found, bodies = split_ids(joined_ids), {}, {}, {}
  load_rows(ids)
  for n, id in ipairs(ids) do
    local verdict, job = fence(id, tokens[n])
    if verdict == 'ok' then
      held[#held + 1], found[#held + 1] = id, rows[id]
      list_payload(bodies, id, job.x)
      defer('ZADD', K.active, digits(now + lease), id)
    end
  end
  flush(K.active)
  return reply_with(status, table.concat(held, ' '), found, bodies)
end
