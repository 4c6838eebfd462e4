#!lua flags=no-writes
-- Since when the oldest pending job has been pending, or 0.
--
-- A short queue is read whole. A long one is searched: no job was pending before its id was made,
-- each priority's jobs are in the order of their ids, and `waiting` has a bound for each group.
-- The reply is always the time of a job that is pending.
-- Uses: limits, queries, request, rows, store, tuning, wait_lists

local CLOSE = 500000  -- A job that could be only so much older is not looked for.
local PROBES = 32
local VISIT = 4  -- What a read of an index costs, in rows.

local oldest, budget = FOREVER, 0

local function look_at(members)
  local ids = {}
  for n, member in ipairs(members) do ids[n] = string.sub(member, -14) end
  for _, row in ipairs(ids[1] and call('HMGET', K.rows, unpack(ids)) or ids) do
    if row then oldest = math.min(oldest, (select(3, struct.unpack(LEASE_HEAD, row)))) end
  end
  budget = budget - #ids - VISIT
end

-- Search the jobs of one priority, which are at positions `first` to `last` of `key`.
local function search_priority(key, first, last)
  local count = 2
  while first <= last and count <= 2 * PROBES and budget > 0 do
    local members = range_of(key, first, math.min(count, last - first + 1))
    look_at(members)
    if minted_at(string.sub(members[#members], -14)) + CLOSE >= oldest then return end
    first, count = first + count, count * 4
  end
  -- Retries or delayed jobs are in front. The first job behind them may be older than they are.
  while first <= last and budget > 0 do
    local middle = math.floor((first + last) / 2)
    local id = string.sub(range_of(key, middle, 1)[1], -14)
    local job, made = load_job(id), minted_at(id)
    oldest, budget = math.min(oldest, job and job.at or FOREVER), budget - VISIT
    if made + CLOSE >= oldest then last = middle - 1 else first = middle + 1 end
  end
end

local function search_ungrouped()
  local count = call('ZCARD', K.pending)
  budget = OLDEST_READS
  while count > 0 and budget > 0 do  -- From the lowest priority, the likeliest to be starved.
    local rank = call('ZRANGE', K.pending, digits(count - 1), digits(count - 1), 'WITHSCORES')[2]
    local above = call('ZCOUNT', K.pending, '-inf', '(' .. rank)
    search_priority(K.pending, above, count - 1)
    count = above
  end
end

local function search_group(group)
  local key = group_key(group)
  local from, to = '[' .. key, '(' .. key .. '\255\255'
  budget = budget - VISIT
  while budget > 0 do
    local members = call('ZRANGEBYLEX', K.grouped, from, to, 'LIMIT', '0', '4')
    look_at(members)
    local last = members[4]
    if not last then return end
    local is_done = minted_at(string.sub(last, -14)) + CLOSE >= oldest
    from = '(' .. (is_done and string.sub(last, 1, -15) .. '\255' or last)
  end
end

local function search_groups()
  local bounds = call('ZRANGE', K.waiting, '0', digits(PROBES - 1), 'WITHSCORES')
  budget = OLDEST_READS
  for n = 1, #bounds, 2 do
    if bounds[n + 1] + CLOSE >= oldest or budget <= 0 then break end
    local left = budget  -- No one group may take it all.
    budget = math.min(left, OLDEST_READS / 2)
    left = left - budget
    search_group(bounds[n])
    budget = budget + left
  end
  if call('ZCARD', K.waiting) >= call('ZCARD', K.backlog) then return end
  -- Release 0.1.0 filled some groups, which have no bound.
  local groups = call('ZRANGE', K.backlog, digits(-PROBES / 2), '-1')
  for _, group in ipairs({range_of(K.backlog, 0, 1)[1], unpack(groups)}) do
    budget = 2 * VISIT
    search_group(group)
  end
end

-- A subqueue may stand still while the others of its group move, so each one's first job is read.
-- Among many, there are two samples: one of the subqueues, and one of the jobs, for long backlogs.
local function search_subqueues()
  local heads, seen, is_few = {}, {}, Q.subqueues <= OLDEST_READS
  local function add_head(prefix)
    if not seen[prefix] then heads[#heads + 1] = members_from(K.grouped, prefix, '1')[1] end
    seen[prefix] = true
  end
  local listed = range_of(K.wait_lists, 0, is_few and OLDEST_READS or 0)
  for _, member in ipairs(is_few and listed or sample_of(K.wait_lists, 0, Q.subqueues)) do
    local _, name = unpack_listed(member)
    local needs, group = string.match(name, '^([^\t]*)\t(.*)$')
    add_head(subqueue_key(needs, group))
  end
  for _, member in ipairs((sample_of(K.grouped, 0, call('ZCARD', K.grouped)))) do
    add_head(string.sub(member, 1, -15))
  end
  look_at(heads)
end

return reading(function()
  if pending_count() <= OLDEST_READS then
    look_at(ids_in(PENDING, 0, OLDEST_READS))
  else
    search_ungrouped()
    budget = OLDEST_READS
    if Q.subqueues then
      search_group('')
      search_subqueues()
    end
    search_groups()
  end
  return oldest % FOREVER
end)
