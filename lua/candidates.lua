#!lua flags=no-writes
-- The jobs that a claim would consider once the upkeep was done.
-- Reply: the fields of the model's `CandidateJobs`, with each limiter state packed and, for
--   a weight, the size of what was sampled or 0.
-- Uses: lifecycle, limits, links, queries, request, rows, store, tuning, wait_lists

local function count_until(key, time)
  return call('ZCOUNT', key, '-inf', digits(time))
end

local function candidate(job)
  return {rank_of(job), job.id, job.x.cost or 1, job.x.needs or '', job.x.costs or ''}
end

local function candidates(ids)
  local found = {}
  load_rows(ids)
  for _, id in ipairs(ids) do
    if load_job(id) then found[#found + 1] = candidate(load_job(id)) end
  end
  return found
end

local function reads_each(count)
  return math.min(math.max(math.floor(COST_READS / count), 1), BATCH)
end

-- Also gives the groups whose timers have passed, and whether upkeep would do more than these.
local function due_jobs()
  local due, groups, is_behind = {}, {}, false
  for _, key in ipairs({K.timers, K.scheduled, K.active}) do
    local names, population = sample_of(key, 0, count_until(key, now))
    local ids = key == K.timers and {} or names
    is_behind = is_behind or population > 0
    for _, timer in ipairs(key == K.timers and names or {}) do
      local kind, name = string.sub(timer, 1, 1), string.sub(timer, 2)
      if kind == 'w' then ids[#ids + 1] = name end
      if kind == 'g' then groups[#groups + 1] = name end
      is_behind = is_behind or kind == 'e' or kind == 'f'
    end
    load_rows(ids)
    for _, id in ipairs(ids) do
      local job, was_active = load_job(id), key == K.active
      if not job or was_active and (job.x.cancelling or (job.x.lost or 0) + 1 >= MAX_LOST) then
        is_behind = true
      else
        due[#due + 1] = {candidate(job), job.x.group or '', was_active, population}
      end
    end
  end
  return due, groups, is_behind
end

local function has_jobs_soon()
  local from, to = digits(now + 1), digits(now + SOON)
  if call('ZCOUNT', K.scheduled, from, to) > 0 then return true end
  local timers = call('ZRANGEBYSCORE', K.timers, from, to, 'LIMIT', '0', digits(BATCH))
  if #timers == BATCH then return true end
  for _, timer in ipairs(timers) do
    local kind, name = string.sub(timer, 1, 1), string.sub(timer, 2)
    if kind == 'w' or kind == 'g' and limiter_of(name).r.pending then return true end
  end
  return false
end

-- A group's state, how many jobs it has pending, and the ids of those whose costs matter.
local function read_group(name, reads)
  if name == '' then
    local ids = range_of(K.pending, 0, Q.own.rate and reads or 0)
    return {}, call('ZCARD', K.pending), ids
  end
  local limiter, ids = limiter_of(name), {}
  local r, key = limiter.r, limiter.key
  local _, rate, ordered = rules_of(r)
  local members = members_from(K.grouped, key, digits(reads))
  local pending = #members < reads and #members or unthrottled(r)
  if pending == 0 or not (Q.own.rate or rate or ordered) then return r, pending, ids end
  if not ordered then
    for n, member in ipairs(members) do ids[n] = string.sub(member, -14) end
  elseif r.holder_rank or not r.holder then
    ids[1] = select(2, next_of(limiter, ordered))
  end
  return r, pending, ids
end

local function sort_by_turn(names)
  local turns, places = {}, {}
  for n, name in ipairs(names) do
    turns[name], places[name] = name == '' and Q.ungrouped_turn or limiter_of(name).r.turn, n
  end
  table.sort(names, function(a, b)
    if turns[a] == turns[b] then return places[a] < places[b] end
    return (turns[a] or FOREVER) < (turns[b] or FOREVER)
  end)
end

local function size_of(subqueue)
  local packed = call('HGET', K.subqueues, subqueue)
  return packed and cmsgpack.unpack(packed).size or 0
end

local function add_longest_subqueues(add)
  local total = call('ZCARD', K.grouped)
  for _, member in ipairs((sample_of(K.grouped, 0, total))) do
    local group, at = struct.unpack('>Hc0', member)
    local name = string.byte(member, at) == 255 and string.sub(member, at + 1, -19) .. group
    if name and size_of(name) * SAMPLED >= total then add(name, 0) end
  end
end

-- Lists are in the order of their names' lengths, and those of shapes come last for each length.
-- Unlike the model, this gives up if the other lists have hundreds of different lengths.
local function add_first_of_each_shape(add)
  local from, shapes = '-', 0
  for _ = 1, 2 * BATCH do
    local member = call('ZRANGEBYLEX', K.wait_lists, from, '+', 'LIMIT', '0', '1')[1]
    if not member or shapes == SAMPLED then return end
    local place, name = unpack_listed(member)
    from = '[' .. string.sub(member, 1, 2) .. 's'
    if string.sub(place, 1, 1) == 's' then
      from, shapes = '(' .. group_key(place) .. '\255', shapes + 1
      add(name, 0)
    end
  end
end

-- Among many: the longest, the first of each shape, and a sample that stands for the rest.
local function read_subqueues()
  local names, populations, found = {}, {}, {}
  local function add(name, population)
    if not populations[name] then names[#names + 1], populations[name] = name, population end
  end
  local members, population = sample_of(K.wait_lists, 0, Q.subqueues or 0)
  if population > 0 then
    add_longest_subqueues(add)
    add_first_of_each_shape(add)
  end
  for _, member in ipairs(members) do add(select(2, unpack_listed(member)), population) end
  for n, name in ipairs(names) do
    local needs, group = string.match(name, '^([^\t]*)\t(.*)$')
    local ids = members_from(K.grouped, subqueue_key(needs, group), digits(reads_each(#names)))
    for m, member in ipairs(ids) do ids[m] = string.sub(member, -14) end
    local state = cmsgpack.pack(group == '' and {} or limiter_of(group).r)
    found[n] = {needs, group, state, size_of(name), candidates(ids), populations[name]}
  end
  return found
end

return reading(function()
  local due, timed, is_behind = due_jobs()
  is_behind = is_behind or call('EXISTS', FAN_OUTS) == 1 or Q.sweep ~= nil
    or (Q.latest or 0) - now >= LEAST_STEP
  local names, populations = {''}, {[''] = 0}
  local function add(name, population)
    if not populations[name] then names[#names + 1], populations[name] = name, population end
  end
  for _, member in ipairs(range_of(K.turns, 0, SAMPLED)) do add(string.sub(member, 8), 0) end
  for _, name in ipairs(timed) do add(name, 0) end
  for _, job in ipairs(due) do add(job[2], 0) end
  local is_partial = is_behind or call('ZCARD', K.turns) > SAMPLED
  if is_partial then
    for _, name in ipairs(range_of(K.backlog, 0, SAMPLED)) do add(name, 0) end
    local others, population = sample_of(K.backlog, SAMPLED, call('ZCARD', K.backlog) - SAMPLED)
    for _, name in ipairs(others) do add(name, population) end
  end

  sort_by_turn(names)
  local groups, reads = {}, reads_each(#names)
  for n, name in ipairs(names) do
    local r, pending, ids = read_group(name, reads)
    groups[n] = {name, cmsgpack.pack(r), pending, candidates(ids), populations[name]}
  end
  local expired = count_until(K.active, now)
  local needs_upkeep = is_behind or expired > 0 or has_messages() or Q.shifting ~= nil
    or count_until(K.ticks, now + SOON) > 0
  local own, defaults = unpack(queue_limits())
  return {
    now, cmsgpack.pack(own), cmsgpack.pack(defaults), call('ZCARD', K.active) - expired,
    groups, due, read_subqueues(), needs_upkeep, has_jobs_soon(), is_partial,
  }
end)
