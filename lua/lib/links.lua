-- How events travel along the links between jobs.
--
-- A page is a field of the data hash: a queue's name, a gate, and some of that queue's ids, with
-- spaces between. The gate is '-' but on a child's link to the job that adopted it.
-- A fan-out is an entry of a list: the event, the page's field and the cause, with spaces between.
-- A message is a member of the outbox: its queue, a space, its number in 16 digits, and msgpack.
-- Uses: admission, lifecycle, request, rows, store, tuning

PARENTS = '<'
DEPENDANTS = '>'
MEMBERS = '*'

function page_name(id, side, number)
  return id .. side .. (number == 0 and '0' or digits(number))
end

function links_in(pages)
  local count = 0
  for _, page in ipairs(pages) do
    count = count + (#page - select(2, string.find(page, '^%S+ %S+ ')) + 1) / 15
  end
  return count
end

known_peers = {}

function add_peer(queue)
  if queue ~= queue_name and not known_peers[queue] then
    known_peers[queue] = true
    call('HSETNX', K.peers, queue, '0')
  end
end

function add_pages(id, side, first, pages)
  for n, page in ipairs(pages) do
    defer('HSET', K.data, page_name(id, side, first + n - 1), page)
    add_peer(string.match(page, '^%S+'))
  end
  return nonzero(first + #pages)
end

function link(job, parents, dependants)
  local x = job.x
  if parents[1] then
    x.waiting = plus(x.waiting, links_in(parents))
    x.parents = add_pages(job.id, PARENTS, x.parents or 0, parents)
  end
  if dependants[1] then
    x.pins = plus(x.pins, links_in(dependants))
    x.dependants = add_pages(job.id, DEPENDANTS, x.dependants or 0, dependants)
  end
  save(job)
end

last_page, last_queue, last_gate, last_ids = false, false, false, false

function fan_out_page(event, name, cause, page)
  if event == 'drop' or event == 'open' or event == 'discard' then defer('HDEL', K.data, name) end
  if event == 'drop' or not page then return 1 end
  if page ~= last_page then  -- The children of a fan-in all have the same one.
    last_page, last_queue, last_gate, last_ids = page, string.match(page, '^(%S+) (%S+) (.*)')
  end
  local queue, gate, ids = last_queue, last_gate, last_ids
  if queue == queue_name then
    apply_event(event, ids, cause, gate)
  else
    -- Following the clock keeps the numbers rising across a wiped server.
    Q[LAST_MESSAGE] = math.max(Q[LAST_MESSAGE] + 1, now)
    local address = string.format('%s %016d', queue, Q[LAST_MESSAGE])
    defer('ZADD', K.outbox, '0', address .. cmsgpack.pack({event, ids, cause, gate}))
  end
  return (#ids + 1) / 15
end

function fan_out()  -- Lazy
  local count, chunk = 0, 4  -- Pages may be long or short, so the reads start small.
  while count < BATCH do
    local entries = read('LRANGE', FAN_OUTS, '0', digits(math.min(chunk, BATCH - count) - 1))
    if #entries == 0 then return end
    local kinds, names, causes, taken = {}, {}, {}, 0
    for n = 1, #entries do
      kinds[n], names[n], causes[n] = string.match(entries[n], '^(%S+) (%S+) (.*)')
    end
    local pages = read('HMGET', K.data, unpack(names))
    while taken < #entries and count < BATCH do
      taken = taken + 1
      count = count + fan_out_page(kinds[taken], names[taken], causes[taken], pages[taken])
    end
    read('LTRIM', FAN_OUTS, digits(taken), '-1')
    chunk = chunk * 4
  end
end

function has_messages()
  if Q.unsent then return true end
  if absent[FAN_OUTS] and absent[K.outbox] then return false end
  flush(FAN_OUTS)
  flush(K.outbox)
  return call('EXISTS', FAN_OUTS, K.outbox) > 0
end

-- With a cause, the last release cancels the job. One that failed stays dead, as a record.
function unpin(job, cause)
  local x = job.x
  local last = x.pins == 1 and is_kept(job.state)
  local is_orphan = x.pins == 1 and not last and cause ~= ''
  if is_orphan and (job.state ~= DEAD or x.stranded or x.waiting) then
    x.pins, x.orphaned = nil, true
    if not x.faults then x.last_error = cause end
    return cancel(job)
  end
  -- A job that stays is only given a new score.
  if last and job.at + lifetime(job) <= now then leave(job) end
  x.pins = plus(x.pins, -1)
  if last then keep_outcome(job, job.state, job.at) else save(job) end
end

function count_event(x, event, cause)
  if event == 'again' then
    x.waiting, x.broken = plus(x.waiting, 1), plus(x.broken, -1)
    if not x.broken then x.cause = nil end
    return
  end
  if event == 'broke' then x.broken, x.cause = plus(x.broken, 1), x.cause or cause end
  x.waiting = plus(x.waiting, -1)
end

-- Change how many children of one gather have not ended, and give that count unless it is zero.
function count_children(x, gate, change)
  local counts = x.gathers or {}
  counts[gate] = plus(counts[gate], change)
  x.gathers = next(counts) and counts or nil
  return counts[gate]
end

function apply_child_event(job, event, gate)
  local left = count_children(job.x, gate, event == 'again' and 1 or -1)
  local events = event == 'broke' and WAKE_FAILURE or 0
  if not (left and job.x.waiting) then events = events + WAKE_GATHER end
  if events > 0 then notify(job, events) end
end

function apply_event(event, joined_ids, cause, gate)
  local ids = #joined_ids == 14 and {joined_ids} or split_ids(joined_ids)
  if #ids > 1 then load_rows(ids) end
  for n = 1, #ids do
    local job = load_job(ids[n])
    if job and event == 'discard' then
      remove(job, true)
    elseif job and event == 'release' then
      unpin(job, cause)
    elseif job and not is_kept(job.state) and string.find(job.x.hears or '', gate, 1, true) then
      if event == 'open' then
        job.x.staged = nil
        start_expiry(job)
      end
      count_event(job.x, event, cause)
      if gate ~= '-' then apply_child_event(job, event, gate) end
      check_dependencies(job)
    end
  end
end

function check_dependencies(job)
  local x = job.x
  local must_die = x.broken and not x.tolerant
  save(job)
  if x.stranded and not must_die then
    if not retake_key(job) then  -- It stays dead, as one that an operator may replay.
      x.stranded = nil
      return
    end
    revive(job)
    enter(job, BLOCKED, now)
  end
  if job.state ~= BLOCKED or x.awaiting then return end
  if x.cancelling and not x.staged then
    leave(job)
    finish(job, CANCELLED)
  elseif must_die then
    leave(job)
    x.stranded, x.last_error = true, x.cause
    finish(job, DEAD)
  elseif not x.waiting then
    local due = x.due or 0
    leave(job)
    x.broken, x.cause, x.due, x.hears, x.gathers = nil, nil, nil, nil, nil
    ready(job, due)
  end
end

function revive(job)
  local x = job.x
  start_fan_out('again', job.id, DEPENDANTS, x.dependants)
  leave(job)
  if x.stranded then x.last_error = nil end
  x.stranded, x.failures, x.lost, x.deferred = nil, nil, nil, nil
end

-- A gate is a field of the data hash that counts its pages of members.
function gate_pages(gate)
  return tonumber(read('HGET', K.data, gate .. 'G'))
end

function close_gate(gate, event)
  start_fan_out(event, gate, MEMBERS, gate_pages(gate))
  defer('HDEL', K.data, gate .. 'G')
  set_timer('f' .. gate, nil)
end
