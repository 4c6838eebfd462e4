-- How a lease ends: by its holder's word, or by running out.
-- Uses: lanes, lifecycle, links, request, rows, store

MAX_LOST = 10

function holds_nothing(x)
  for name in pairs(x) do
    if name ~= 'payload_size' and name ~= 'stowed' and name ~= 'priority' then return false end
  end
  return true
end

-- A plain job needs no decoding: nothing waits on it, and it holds nothing but its lease.
-- Gives the positions of the completions that are not of that kind.
function complete_plain(ids, tokens, results)
  local found, unpack_head = call('HMGET', K.rows, unpack(ids)), struct.unpack
  local others, done, count, deleted, kept_rows, lapses = {}, {}, 0, {}, {}, {}
  local last_keep, lapse
  for n = 1, #ids do
    local id, row, result, x, extras = ids[n], found[n], results[n] or '', nil, ''
    local state, attempts, keep, extras_size
    if row then state, attempts, keep, extras_size = unpack_head('>BI4xxxxxxxxI4H', row) end
    if row and extras_size > 0 then x, extras = peek_extras(row, extras_size) end
    -- 97 is the letter of ACTIVE, and a result that is a number names a large body.
    if state ~= 97 or attempts ~= tokens[n] or type(result) == 'number'
      or (x and not holds_nothing(x)) then
      others[#others + 1], rows[id] = n, row
    else
      count = count + 1
      done[count], changed[count] = id, id
      if keep == 0 then
        deleted[#deleted + 1] = id
        if x and x.payload_size then defer('HDEL', K.data, payload_field(id, x)) end
      else
        local at, payload = #lapses, string.sub(row, HEAD_SIZE + extras_size + 1)
        local new_head = struct.pack(HEAD, COMPLETED, attempts, now, keep, extras_size, #result)
        if keep ~= last_keep then last_keep, lapse = keep, digits(now + keep * SECOND) end
        kept_rows[at + 1], lapses[at + 1] = id, lapse
        kept_rows[at + 2], lapses[at + 2] = new_head .. extras .. result .. payload, id
        Q.kept = Q.kept + ROW_WEIGHT + (x and x.payload_size or #payload) + #result
      end
    end
  end
  if count > 0 then call('ZREM', K.active, unpack(done)) end
  if #deleted > 0 then call('HDEL', K.rows, unpack(deleted)) end
  if #lapses > 0 then
    call('HSET', K.rows, unpack(kept_rows))
    call('ZADD', K.completed, unpack(lapses))
  end
  Q.completed = Q.completed + count
  return others
end

function complete(id, token, result)
  local job = load_job(id)
  local verdict = fence(job, token)
  if verdict == 'ok' then
    leave(job)
    if job.x.cancelling then
      finish(job, CANCELLED)
    else
      set_result(job, result)
      finish(job, COMPLETED)
    end
  end
  return verdict
end

function block(job, is_join, delay, record, tolerant, wake_on)
  local x, has_children = job.x, bit.band(wake_on, WAKE_GATHER) > 0
  local is_over = wake_on > 0 and (x.woken or (has_children and not x.waiting))
  x.woken, x.signalled = nil, nil
  -- Its children may need the line.
  if x.group and (is_join or has_children) then give_up_line(x.group, job.id) end
  if is_over or (not is_join and has_record(job.id, record)) then return ready(job, now) end
  x.wake_on = nonzero(wake_on)
  enter(job, BLOCKED, now)
  if is_join then
    x.tolerant = tolerant or nil
    return reconsider(job)
  end
  x.awaiting = record
  if delay > 0 then set_timer('w' .. job.id, now + delay) end
end

function take_setback(job, way, delay, text, traceback, tolerant, wake_on)
  local x = job.x
  if x.cancelling then return finish(job, CANCELLED) end
  if way == 'defer' then
    x.deferred, x.last_error = x.deferred or now, text
  elseif way == 'retry' or way == 'die' then
    log_fault(job, text, traceback)
    x.failures, x.deferred = plus(x.failures, 1), nil
  elseif way ~= 'release' or delay > 0 then
    x.deferred = nil
  end
  if way == 'die' then
    finish(job, DEAD)
  elseif way == 'await' or way == 'join' then
    block(job, way == 'join', delay, text, tolerant, wake_on)
  else
    ready(job, now + delay)
  end
end

function set_back(id, token, ...)
  local job = load_job(id)
  local verdict = fence(job, token)
  if verdict == 'ok' then
    leave(job)
    take_setback(job, ...)
  end
  return verdict
end

-- `others` are the positions of the completions that are not plain.
function settle_others(others, ids, tokens, results, setbacks)  -- Lazy
  local refused, setback_ids = {}, {}
  local function note(position, verdict)
    if verdict ~= 'ok' then refused[#refused + 1], refused[#refused + 2] = position - 1, verdict end
  end
  for _, n in ipairs(others) do note(n, complete(ids[n], tokens[n], body(results[n] or ''))) end
  for n, setback in ipairs(setbacks) do setback_ids[n] = setback[1] end
  prefetch(setback_ids)
  for n, setback in ipairs(setbacks) do note(#ids + n, set_back(unpack(setback))) end
  return refused
end

-- Gives the refusals, as a flat list of position and verdict.
function settle(ids, tokens, results, setbacks)
  local others = ids[1] and complete_plain(ids, tokens, results) or ids
  return (others[1] or setbacks[1]) and settle_others(others, ids, tokens, results, setbacks) or {}
end

function reap(time)  -- Lazy
  local lapsed = due_in(K.active, time)
  each_indexed(ACTIVE, lapsed, function(job)
    local x = job.x
    leave(job)
    log_fault(job, 'its worker lost the lease', '')
    x.lost, x.leaked = plus(x.lost, 1), true
    if x.cancelling then
      finish(job, CANCELLED)
    elseif x.lost >= MAX_LOST then
      finish(job, DEAD)
    else
      ready(job, now)
    end
  end)
  return #lapsed
end
