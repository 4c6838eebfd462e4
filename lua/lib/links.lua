-- How news travels along the links between jobs.
--
-- A page is a field of the data hash: a queue's name, a gate, and some of that queue's ids, with
-- spaces between. The gate is '-' but on a child's link to the job that adopted it.
-- A walk is an entry of a list: the news, the page's field and the cause, with spaces between.
-- A letter is a member of the outbox: its queue, a space, its number in 16 digits, and msgpack.
-- Uses: admission, lifecycle, request, rows, store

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

met = {}

function meet(queue)
  if queue ~= queue_name and not met[queue] then
    met[queue] = true
    call('HSETNX', K.peers, queue, '0')
  end
end

function add_pages(id, side, first, pages)
  for n, page in ipairs(pages) do
    defer('HSET', K.data, page_name(id, side, first + n - 1), page)
    meet(string.match(page, '^%S+'))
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

function take_walk(news, name, cause, page)
  if news == 'drop' or news == 'open' or news == 'discard' then defer('HDEL', K.data, name) end
  if news == 'drop' or not page then return 1 end
  if page ~= last_page then  -- The children of a fan-in all have the same one.
    last_page, last_queue, last_gate, last_ids = page, string.match(page, '^(%S+) (%S+) (.*)')
  end
  local queue, gate, ids = last_queue, last_gate, last_ids
  if queue == queue_name then
    tell(news, ids, cause, gate)
  else
    -- Following the clock keeps the numbers rising across a wiped server.
    Q.posted = math.max(Q.posted + 1, now)
    local address = string.format('%s %016d', queue, Q.posted)
    defer('ZADD', K.outbox, '0', address .. cmsgpack.pack({news, ids, cause, gate}))
  end
  return (#ids + 1) / 15
end

function walk()  -- Lazy
  local told, chunk = 0, 4  -- Pages may be long or short, so the reads start small.
  while told < BATCH do
    local walks = read('LRANGE', K.walks, '0', digits(math.min(chunk, BATCH - told) - 1))
    if #walks == 0 then return end
    local kinds, names, causes, taken = {}, {}, {}, 0
    for n = 1, #walks do
      kinds[n], names[n], causes[n] = string.match(walks[n], '^(%S+) (%S+) (.*)')
    end
    local pages = read('HMGET', K.data, unpack(names))
    while taken < #walks and told < BATCH do
      taken = taken + 1
      told = told + take_walk(kinds[taken], names[taken], causes[taken], pages[taken])
    end
    read('LTRIM', K.walks, digits(taken), '-1')
    chunk = chunk * 4
  end
end

function has_mail()
  if absent[K.walks] and absent[K.outbox] then return false end
  flush(K.walks)
  flush(K.outbox)
  return call('EXISTS', K.walks, K.outbox) > 0
end

function unpin(job)
  local last = job.x.pins == 1 and is_kept(job.state)
  -- A job that stays is only given a new score.
  if last and job.at + job.keep * SECOND <= now then leave(job) end
  job.x.pins = plus(job.x.pins, -1)
  if last then retire(job, job.state, job.at) else save(job) end
end

function count_news(x, news, cause)
  if news == 'again' then
    x.waiting, x.broken = plus(x.waiting, 1), plus(x.broken, -1)
    if not x.broken then x.cause = nil end
    return
  end
  if news == 'broke' then x.broken, x.cause = plus(x.broken, 1), x.cause or cause end
  x.waiting = plus(x.waiting, -1)
end

-- Change how many children of one gather have not ended, and give that count unless it is zero.
function count_children(x, gate, change)
  local counts = x.gathers or {}
  counts[gate] = plus(counts[gate], change)
  x.gathers = next(counts) and counts or nil
  return counts[gate]
end

function hear_child(job, news, gate)
  local left = count_children(job.x, gate, news == 'again' and 1 or -1)
  local events = news == 'broke' and WAKE_FAILURE or 0
  if not (left and job.x.waiting) then events = events + WAKE_GATHER end
  if events > 0 then notify(job, events) end
end

function tell(news, joined_ids, cause, gate)
  local ids = #joined_ids == 14 and {joined_ids} or split_ids(joined_ids)
  if #ids > 1 then prefetch(ids) end
  for n = 1, #ids do
    local job = load_job(ids[n])
    if job and news == 'discard' then
      remove(job, true)
    elseif job and news == 'release' then
      unpin(job)
    elseif job and not is_kept(job.state) and string.find(job.x.hears or '', gate, 1, true) then
      if news == 'open' then
        job.x.staged = nil
        start_expiry(job)
      end
      count_news(job.x, news, cause)
      if gate ~= '-' then hear_child(job, news, gate) end
      reconsider(job)
    end
  end
end

function reconsider(job)
  local x = job.x
  local doomed = x.broken and not x.tolerant
  save(job)
  if x.stranded and not doomed then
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
  elseif doomed then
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
  post('again', job.id, DEPENDANTS, x.dependants)
  leave(job)
  if x.stranded then x.last_error = nil end
  x.stranded, x.failures, x.lost, x.deferred = nil, nil, nil, nil
end

-- A gate is a field of the data hash that counts its pages of members.
function gate_pages(gate)
  return tonumber(read('HGET', K.data, gate .. 'G'))
end

function close_gate(gate, news)
  post(news, gate, MEMBERS, gate_pages(gate))
  defer('HDEL', K.data, gate .. 'G')
  set_timer('f' .. gate, nil)
end

-- A staged job's dependants may not exist yet, so it ends only once its flow is decided.
function withdraw(job)
  if not (job.x.staged and job.state == BLOCKED) then return false end
  job.x.cancelling = true
  enter(job, BLOCKED, job.at, FOREVER)
  return true
end

function remove_or_withdraw(job)
  if withdraw(job) then job.keep = 0 else remove(job) end
end

-- Apply `change` to each job, pass on the news, and reply with the verdicts.
function change_each(ids, change)
  local verdicts = {}
  prefetch(ids)
  for n, id in ipairs(ids) do
    local job = load_job(id)
    verdicts[n] = job and (change(job) or 'ok') or 'gone'
  end
  walk()
  return {verdicts, has_mail()}
end
