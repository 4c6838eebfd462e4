-- How a lease ends: by a completion, a nack, or running out.
-- Uses: faults, history, lifecycle, limits, links, notices, request, rows, runs, store, tags
-- Uses: task_counts, tuning

function holds_nothing(x)
  for name in pairs(x) do
    if name ~= 'group' and name ~= 'runs' and name ~= 'weight' and name ~= 'payload_size'
      and name ~= 'ends' and name ~= 'failures' and name ~= 'faults' and name ~= 'last_error'
      and name ~= 'text_keys' and name ~= 'restarts' and name ~= UPLOADED and name ~= 'priority'
      and name ~= 'tags' and name ~= 'needs' and name ~= 'costs' and name ~= 'cost'
      and name ~= 'start_by' and name ~= 'progress' and name ~= 'records' then
      return false
    end
  end
  return true
end

-- Whether a job that holds its lease may complete as a plain one. If so, it has left its group.
function leaves_group(id, x, is_plain)  -- Lazy
  local limiter = limiter_of(x.group)
  touch(limiter)  -- Whichever way it completes, as this orders the groups' turns.
  if not is_plain or limiter.r.holder == id then return false end
  limiter.r.active = plus(limiter.r.active, -1)
  return true
end

-- The packed extras of a plain job's outcome, which have its run.
function with_run(x, packed, attempts, started, worker)
  if x and x.runs and has_run(x.runs, attempts) then return packed end
  if x and (x.runs or x.last_error) then  -- Release 0.1.0 notes errors and no runs.
    local job = {x = cmsgpack.unpack(packed), attempts = attempts, at = started}  -- `x` is shared.
    note_run(job, worker)
    return cmsgpack.pack(job.x)
  end
  local only_run = cmsgpack.pack({['runs'] = {attempts, started, worker}})
  if not x then return only_run end
  -- The first byte of a small map counts its fields.
  return string.char(string.byte(packed) + 1) .. string.sub(packed, 2) .. string.sub(only_run, 2)
end

-- A plain job needs no decoding: nothing waits on it, and it holds nothing but its lease.
-- Gives the positions of the completions that are not of that kind.
function complete_plain(ids, tokens, results, worker)
  local found, unpack_head = call('HMGET', K.rows, unpack(ids)), struct.unpack
  local others, done, count, deleted, kept_rows, lapses = {}, {}, 0, {}, {}, {}
  -- Most jobs are like the one before, so what was worked out for that one is used again.
  local last_x, last_attempts, last_start, last_keep, last_size
  local is_simple, extras, new_head, lapse
  for n = 1, #ids do
    local id, row, result, x, packed = ids[n], found[n], results[n], nil, nil
    local state, attempts, started, keep, extras_size
    if row then state, attempts, started, keep, extras_size = unpack_head(HEAD, row) end
    local is_plain = holds_lease(state, attempts, tokens[n])
    if is_plain then
      if extras_size > 0 then x, packed = peek_extras(row, extras_size) end
      if x ~= last_x or attempts ~= last_attempts or started ~= last_start then
        last_x, last_attempts, last_start, extras = x, attempts, started, nil
        is_simple = not x or holds_nothing(x)
      end
      is_plain = is_simple and not (result and type(result) == 'number')  -- That names a body.
      if x and x.group then is_plain = leaves_group(id, x, is_plain) end
    end
    if not is_plain then
      others[#others + 1], rows[id] = n, row
    else
      count = count + 1
      done[count], changed[count] = id, id
      if keep == 0 then
        deleted[#deleted + 1] = id
        if x then
          if x.payload_size then defer('HDEL', K.data, payload_field(id, x)) end
          if x.tags then drop_tags(id, x.tags) end
          if x.records then drop_records(id, x) end
          if x.faults then delete_faults(id, x) end
        end
      else
        local at, payload = #lapses, string.sub(row, HEAD_SIZE + extras_size + 1)
        result = result or ''
        if keep ~= last_keep then
          last_keep, lapse, last_size = keep, digits(now + keep * SECOND), nil
          local keeps, word = Q.keeps or '', string.format('%11d', keep)
          Q.keeps = with_keep(keeps, word)
        end
        if not extras then
          extras, last_size = with_run(x, packed, attempts, started, worker), nil
        end
        if #result ~= last_size then
          last_size = #result
          new_head = struct.pack(HEAD, COMPLETED, attempts, now, keep, #extras, last_size)
        end
        kept_rows[at + 1], lapses[at + 1] = id, lapse
        kept_rows[at + 2], lapses[at + 2] = new_head .. extras .. result .. payload, id
        Q.kept = Q.kept + ROW_WEIGHT + #payload + last_size
          + (x and (x.payload_size or 0) + (x.weight or 0) or 0)
      end
    end
  end
  if count > 0 then call('ZREM', K.active, unpack(done)) end
  if #deleted > 0 then call('HDEL', K.rows, unpack(deleted)) end
  if #lapses > 0 then
    call('HSET', K.rows, unpack(kept_rows))
    call('ZADD', K.completed, unpack(lapses))
  end
  add_total('completed', count)
  return others
end

function complete(job, worker, result)
  note_run(job, worker)
  if job.x.cancelling then
    note_end(job, 'cancelled', 0)
    return finish(job, CANCELLED)
  end
  set_result(job, body(result or ''))
  finish(job, COMPLETED)
end

function block(job, is_join, delay, record, tolerant, wake_on, also_awaiting)
  local x, has_children = job.x, bit.band(wake_on, WAKE_GATHER) > 0
  local is_over = wake_on > 0 and (x.woken or (has_children and not x.waiting))
  x.woken, x.signalled = nil, nil
  -- Its children may need the group's order.
  if x.group and (is_join or has_children) then release_order(x.group, job.id) end
  if is_over or (not is_join and has_record(job.id, record)) then return ready(job, now) end
  x.wake_on = nonzero(wake_on)
  enter(job, BLOCKED, now)
  if is_join then
    x.tolerant = tolerant or nil
    return check_dependencies(job)
  end
  x.awaiting, x.also_awaiting = record, also_awaiting[1] and also_awaiting
  if delay > 0 then set_timer('w' .. job.id, now + delay) end
end

-- The fields after `traceback` may be left out, unless the job is to block.
function apply_nack(job, worker, kind, delay, text, traceback, tolerant, wake_on, also_awaiting,
                    needs, waited)
  local x, how = job.x, ending_of(kind, delay, text)
  if how then
    note_run(job, worker)
    note_end(job, x.cancelling and 'cancelled' or how, delay)
  end
  if waited then
    count_return(waited)
  elseif kind ~= 'retry' and kind ~= 'die' then
    Q.suspended = plus(Q.suspended, 1)
  end
  if x.cancelling then return finish(job, CANCELLED) end
  if needs and needs[1] then set_needs(x, needs[1], needs[2]) end
  if x.start_by and x.start_by[1] == job.attempts and (waited or how == 'deferred') then
    x.expires = x.start_by[2]  -- Its handler has not been called.
    start_expiry(job)
  end
  if kind ~= 'release' or delay > 0 then
    x.full = kind == 'full' and plus(x.full, 1) or nil
    x.full_queue = x.full and text ~= '' and text or nil
  end
  if kind == 'defer' then
    x.deferred, x.last_error = x.deferred or now, text
  elseif kind == 'retry' or kind == 'die' then
    log_fault(job, text, traceback)
    x.failures, x.deferred = plus(x.failures, 1), nil
  elseif kind ~= 'release' or delay > 0 then
    x.deferred = nil
  end
  if kind == 'die' then
    finish(job, DEAD)
  elseif kind == 'await' or kind == 'join' then
    block(job, kind == 'join', delay, text, tolerant, wake_on, also_awaiting)
  elseif waited and delay == 0 then
    enter(job, PENDING, math.min(job.at, now) - waited)
  else
    ready(job, now + delay)
  end
end

-- `others` are the positions of the completions that are not plain.
function settle_others(others, ids, tokens, results, nacks, tasks, worker)  -- Lazy
  local refused, nack_ids = {}, {}
  local function end_lease(position, apply, id, token, ...)
    local verdict, job = fence(id, token)
    if verdict == 'ok' then
      leave(job)
      job.task = task_at(tasks, position)
      apply(job, worker, ...)
      job.task = nil
    else
      refused[#refused + 1], refused[#refused + 2] = position - 1, verdict
    end
  end
  for _, n in ipairs(others) do end_lease(n, complete, ids[n], tokens[n], results[n]) end
  for n, nack in ipairs(nacks) do nack_ids[n] = nack[1] end
  load_rows(nack_ids)
  for n, nack in ipairs(nacks) do end_lease(#ids + n, apply_nack, unpack(nack)) end
  return refused
end

-- Gives the refusals, as a flat list of position and verdict.
function settle(ids, tokens, results, nacks, tasks, worker)
  local others = {}
  if Q.heard and ids[1] and string.find(Q.heard, COMPLETED) and is_any_heard(tasks) then
    load_rows(ids)
    for n = 1, #ids do others[n] = n end
  elseif ids[1] then
    others = complete_plain(ids, tokens, results, worker)
    if tasks[1] and #others < #ids then count_plain(tasks, #ids, others) end
  end
  if not (others[1] or nacks[1]) then return others end
  return settle_others(others, ids, tokens, results, nacks, tasks, worker)
end

function reap(time)  -- Lazy
  local expired = due_in(K.active, time)
  each_indexed(ACTIVE, expired, function(job)
    local x = job.x
    leave(job)
    note_run(job, 0)
    note_end(job, 'lost', 0)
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
  return #expired
end
