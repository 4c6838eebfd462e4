-- Choosing the next jobs: the highest priority first, and lanes in turn within it.
--
-- `haul` is one claim: what was asked for, and the ids, tokens, rows and bytes taken so far.
-- Uses: lanes, lifecycle, request, rows, store

SPARE_VISITS = 16
CROWD = 64
STINT = 16

function is_open()
  local own = Q.own
  flush(K.pending)
  flush(K.turns)
  if own.paused or call('EXISTS', K.pending, K.turns) == 0 then return false end
  return not own.concurrency or read('ZCARD', K.active) < own.concurrency
end

-- Lease jobs from `ids`, from position `first` on, and say how many. It stops at one that is
-- missing or that must start at once. A lease changes only a row's head, so none is decoded.
function start_many(haul, ids, first, last)
  local count, size, waited, time = haul.count, haul.size, 0, now
  local taken_ids, tokens, taken_rows, waits = haul.ids, haul.tokens, haul.rows, haul.waits
  local unpack_head, sub, prefix, prefix_attempts = struct.unpack, string.sub, nil, nil
  for n = first, math.min(last, first + haul.room - count - 1) do
    local id = ids[n]
    local row = decoded[id] and current_row(id) or rows[id] or stored_row(id)
    if not row or size >= BYTES then break end
    local attempts, since, extras_size = unpack_head('>xI4I8xxxxH', row)
    if extras_size > 0 then
      local x = peek_extras(row, extras_size)
      if x.expires or x.latest then break end
      if x.payload_size then
        size = size + x.payload_size
        list_payload(haul.bodies, id, x)
      end
    end
    if attempts ~= prefix_attempts then
      prefix, prefix_attempts = struct.pack('>c1I4I8', ACTIVE, attempts + 1, time), attempts
    end
    row = prefix .. sub(row, 14)
    if decoded[id] then decoded[id] = nil end
    count, size, rows[id] = count + 1, size + #row - HEAD_SIZE - extras_size, row
    taken_ids[count], tokens[count], taken_rows[count] = id, attempts + 1, row
    if waits then waits[count] = math.max(time - since, 0) end
    if since < time then waited = waited + (time - since) - (time - since) % 1000 end
  end
  local started = count - haul.count
  haul.count, haul.size = count, size
  Q.claimed, Q.waited = Q.claimed + started, Q.waited + waited / 1000
  return started
end

function must_start_at_once(job)
  return job.x.expires or job.x.latest
end

function start(haul, job)
  if must_start_at_once(job) then haul.costly = true end
  stop_expiry(job)
  if job.x.latest then
    free_key(job)
    job.x.unique, job.x.latest = nil, nil
  end
  save(job)
  start_many(haul, {job.id}, 1, 1)
end

function save_haul(haul)
  if haul.count == 0 then return end
  local ids, taken_rows, deadline, new_rows, leases = haul.ids, haul.rows, haul.deadline, {}, {}
  for n = 1, haul.count do
    local id = ids[n]
    new_rows[n * 2 - 1], leases[n * 2 - 1] = id, deadline
    new_rows[n * 2], leases[n * 2] = taken_rows[n], id
  end
  call('HSET', K.rows, unpack(new_rows))
  read('ZADD', K.active, unpack(leases))
end

-- For a job that `start_many` stopped at. Says whether it has left the pending jobs.
function pass_unusual(haul, id)  -- Lazy
  local job = load_job(id)
  if job and haul.count >= haul.want then return false end
  if job then start(haul, job) else write_off(id, PENDING) end
  return true
end

-- The usual claim: no group has a turn, and the queue has no rate.
function take_ungrouped(haul)
  local ids, passed = read('ZRANGE', K.pending, '0', digits(haul.room - 1)), 0
  prefetch(ids)
  while true do
    passed = passed + start_many(haul, ids, passed + 1, #ids)
    if passed == #ids or haul.size >= BYTES then break end
    if not pass_unusual(haul, ids[passed + 1]) then break end
    passed = passed + 1
  end
  if passed > 0 then call('ZREMRANGEBYRANK', K.pending, '0', digits(passed - 1)) end
end

-- Put a lane into the line behind those of its rank that have waited longer.
function line_up(line, place)
  local low, high = line.next, #line + 1
  local middle = high - 1  -- It usually belongs at the back.
  while low < high do
    local other = line[middle]
    if other.rank < place.rank or (other.rank == place.rank and other.turn < place.turn) then
      low = middle + 1
    else
      high = middle
    end
    middle = math.floor((low + high) / 2)
  end
  table.insert(line, low, place)
end

-- The line of lanes, with the records and first rows of those likely to be served read in bulk.
function form_line(haul, turns, ungrouped)
  local line, groups, ids, expected = {next = 1}, {}, {}, 0
  for n = 1, #turns / 2 do
    local member = turns[n * 2 - 1]
    groups[n] = string.sub(member, 8)
    line[n] = {group = groups[n], rank = turns[n * 2] + 0, turn = struct.unpack('>I7', member)}
  end
  local share = math.max(math.ceil(haul.room / math.max(#line, 1)), haul.stint)
  local most = math.min(#groups, haul.room)
  local records = most > 0 and call('HMGET', K.groups, unpack(groups, 1, most))
  for n, packed in ipairs(records or groups) do
    if expected >= haul.room then break end
    local lane = lanes[groups[n]] or adopt_lane(groups[n], packed)
    local concurrency, _, ordered = rules_of(lane.r)
    local count = math.min(share, lane.r.pending or 0, concurrency or share)
    expected = expected + count
    if not ordered then
      fill_buffer(lane, count + 1)
      for m = 1, count do ids[#ids + 1] = string.sub(lane.buffer[m], -14) end
    end
  end
  for n = 1, math.min(#ungrouped, haul.room * 2), 2 do ids[#ids + 1] = ungrouped[n] end
  prefetch(ids)
  if ungrouped[1] then line_up(line, {rank = ungrouped[2] + 0, turn = Q.ungrouped_turn}) end
  return line
end

-- A turn of a group that has no limits: its next jobs of one rank. Gives how many.
function take_stint(haul, lane, rank)
  local ids, wanted = {}, math.min(haul.stint, lane.r.pending)
  if #lane.buffer - lane.cursor + 1 < wanted then fill_buffer(lane, wanted + 1) end
  local buffer, before = lane.buffer, lane.cursor - 1
  for n = 1, wanted do
    local member_rank, id = unpack_member(buffer[before + n])
    if member_rank ~= rank then break end
    ids[n] = id
  end
  local count = start_many(haul, ids, 1, #ids)
  for n = 1, count do leave_group(lane, rank, ids[n], buffer[before + n]) end
  lane.r.active = plus(lane.r.active, count)
  return count
end

function take_ungrouped_stint(haul, ungrouped, cursor)
  local ids = {}
  for n = cursor, cursor + haul.stint * 2 - 1, 2 do
    if ungrouped[n + 1] ~= ungrouped[cursor + 1] then break end
    ids[#ids + 1] = ungrouped[n]
  end
  local count = start_many(haul, ids, 1, #ids)
  for n = 1, count do defer('ZREM', K.pending, ids[n]) end
  return count
end

function leave_line(lane, rank, id)
  if lane then leave_group(lane, rank, id) else defer('ZREM', K.pending, id) end
end

-- Deal with the next job of a lane, or of the ungrouped jobs if there is no lane.
-- Gives 'served' and how many, 'dropped' if the job left without starting, 'stop', or nothing.
function serve(haul, lane, rank, ungrouped, cursor)
  local own, id, concurrency, rate, ordered = Q.own, ungrouped[cursor], nil, nil, nil
  if lane then
    concurrency, rate, ordered = rules_of(lane.r)
    if not has_slot(lane.r, concurrency, ordered) or opens_at(lane.r, rate) > now then return end
    rank, id = next_of(lane, ordered)
  end
  local limited = own.concurrency or own.rate or concurrency or rate
  if not limited then
    local count = lane and take_stint(haul, lane, rank)
      or take_ungrouped_stint(haul, ungrouped, cursor)
    if count > 0 then return 'served', count end
  end
  local job = load_job(id)
  if not job then
    leave_line(lane, rank, id)
    write_off(id, PENDING)
    return 'dropped'
  end
  local cost = job.x.cost or 1
  if haul.count >= haul.want and (limited or must_start_at_once(job)) then return 'stop' end
  if (own.rate and cost > own.rate[1]) or (rate and cost > rate[1]) then
    leave_line(lane, rank, id)
    log_fault(job, 'its cost of ' .. digits(cost) .. ' is more than the rate limit ever allows', '')
    finish(job, DEAD)
    return 'dropped'
  end
  if rate and fits_at(lane.r, rate, cost) > now then
    lane.r.rest = fits_at(lane.r, rate, cost)
    return
  end
  if own.rate and fits_at(own, own.rate, cost) > now then
    haul.opens = fits_at(own, own.rate, cost)
    return 'stop'
  end
  leave_line(lane, rank, id)
  if concurrency then
    defer('HSET', K.data, id .. 'g', lane.group)
    job.x.noted = true
  end
  start(haul, job)
  if own.rate or rate then haul.costly = true end
  if own.rate then spend(own, own.rate, cost, haul.lag) end
  if rate then spend(lane.r, rate, cost, haul.lag) end
  if ordered then lane.r.holder = id end
  if lane then count_active(lane.group, 1) end
  return 'served', 1
end

-- No more lanes are visited than were read, so one that went to the back passes no unread one.
function take_in_turns(haul, turns, visits)  -- Lazy
  local ungrouped = read('ZRANGE', K.pending, '0', digits(visits), 'WITHSCORES')
  local line, cursor = form_line(haul, turns, ungrouped), 1
  for _ = 1, visits do
    local place = line[line.next]
    if not place or haul.count >= haul.room or haul.size >= BYTES then return end
    if Q.own.rate and fits_at(Q.own, Q.own.rate, 1) > now then return end
    line.next = line.next + 1
    local lane = place.group and lane_of(place.group)
    local outcome, count = serve(haul, lane, place.rank, ungrouped, cursor)
    if outcome == 'stop' then return end
    if lane then
      review(lane, outcome == 'served')
      place.rank, place.turn = lane.r.rank, lane.r.turn
    else
      if outcome == 'served' then Q.turn, Q.ungrouped_turn = Q.turn + 1, Q.turn + 1 end
      cursor = cursor + 2 * (count or 1)
      place.rank, place.turn = tonumber(ungrouped[cursor + 1]), Q.ungrouped_turn
    end
    if place.rank then line_up(line, place) end
  end
end

function claim(want, ahead, lease, lag, timed)
  local own = Q.own
  local haul = {
    want = want, room = math.min(want + ahead, BATCH), deadline = digits(now + lease), lag = lag,
    stint = 1, ids = {}, tokens = {}, rows = {}, bodies = {}, count = 0, size = 0,
    waits = timed and {}, costly = false,
  }
  if own.concurrency then
    haul.room = math.min(haul.room, want, own.concurrency - read('ZCARD', K.active))
  end
  if haul.room > 0 and not own.paused and opens_at(own, own.rate) <= now then
    local visits = math.min(want + ahead + SPARE_VISITS, BATCH)
    local turns = absent[K.turns] and {}
      or read('ZRANGE', K.turns, '0', digits(visits - 1), 'WITHSCORES')
    if #turns == 0 and not own.rate then
      take_ungrouped(haul)
    else
      if ahead > 0 and #turns / 2 >= CROWD then haul.stint = STINT end
      take_in_turns(haul, turns, visits)
      review_touched()
    end
  end
  save_haul(haul)
  haul.opens = haul.opens or opens_at(own, own.rate)
  return haul
end

function reply_with(news, ids, found, bodies, waits)
  attach('rows', found)
  if bodies[1] then attach_bodies(bodies) end
  return answer({news, ids, waits or {}})
end

-- A resend gets those of its jobs that it still holds.
function recall_haul(memo)  -- Lazy
  local news, joined_ids, tokens = cmsgpack.unpack(memo)
  local ids, held, found, bodies = split_ids(joined_ids), {}, {}, {}
  prefetch(ids)
  for n, id in ipairs(ids) do
    local job = load_job(id)
    if fence(job, tokens[n]) == 'ok' then
      held[#held + 1], found[#held + 1] = id, rows[id]
      list_payload(bodies, id, job.x)
    end
  end
  return reply_with(news, table.concat(held, ' '), found, bodies)
end
