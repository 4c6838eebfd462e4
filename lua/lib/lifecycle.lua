-- The moves that every transition is made of: leave a state, enter one, end, be deleted.
-- Uses: faults, history, limits, links, notices, request, rows, schedule_logs, store, streams
-- Uses: tags, task_counts, tuning, wait_lists

WAKE_SIGNAL = 1
WAKE_GATHER = 2
WAKE_FAILURE = 4

function holds_lease(state, attempts, token)  -- Inline
  return state == ACTIVE and attempts == token
end

-- Whether the holder of `token` may write to a job: a verdict, and the job.
function fence(id, token)
  local job = load_job(id)
  if not job or is_finished(job.state) then return 'gone' end
  return holds_lease(job.state, job.attempts, token) and 'ok' or 'stale', job
end

-- Each write begins with an id and a token. Gives the fence's refusal or else what `apply` says.
function each_fenced(writes, apply)
  local ids, verdicts = {}, {}
  for n = 1, #writes do ids[n] = writes[n][1] end
  load_rows(ids)
  for n = 1, #writes do
    local verdict, job = fence(ids[n], writes[n][2])
    verdicts[n] = verdict == 'ok' and apply(job, writes[n]) or verdict
  end
  return verdicts
end

function weight_of(job)
  return ROW_WEIGHT + payload_size(job) + result_size(job) + (job.x.weight or 0)
end

function rank_of(job)
  return 0 - (job.x.priority or 0)
end

function leave(job)
  local state, x = job.state, job.x
  if state == PENDING and x.needs and leave_subqueue(job.id, x, rank_of(job)) then return end
  if state == PENDING and x.group then
    leave_group(limiter_of(x.group), rank_of(job), job.id)
  else
    defer('ZREM', INDEX[state], job.id)
  end
  if state == ACTIVE and x.group then
    count_active(x.group, -1)
  elseif is_kept(state) and not x.pins then
    Q.kept = Q.kept - weight_of(job)
  elseif x.awaiting or x.wake_on then
    set_timer('w' .. job.id, nil)
    x.awaiting, x.also_awaiting, x.wake_on = nil, nil, nil
  end
end

function list_pending(id, group, rank, at)
  if group then
    join_group(limiter_of(group), rank, id, at)
  else
    defer('ZADD', K.pending, digits(rank), id)
  end
end

function enter(job, state, at, score)
  job.state, job.at = state, at
  if state ~= PENDING then
    defer('ZADD', INDEX[state], digits(score or at), job.id)
  elseif not (job.x.needs and join_subqueue(job.id, job.x, rank_of(job), at)) then
    list_pending(job.id, job.x.group, rank_of(job), at)
  end
  save(job)
  wake = true
end

-- An earlier release would start such a job without its limiters, so the format shuts that out.
function set_needs(x, needs, costs)  -- Lazy
  x.needs, x.costs = needs, costs ~= '' and costs or nil
  if needs and meta[1] ~= FORMAT then
    meta[1] = FORMAT
    call('HSET', K.meta, 'format', FORMAT)
  end
end

function ready(job, due)
  if due > now then enter(job, SCHEDULED, due) else enter(job, PENDING, now) end
end

-- Wake a job if it is blocked until one of these events.
function notify(job, events)
  if job.state == BLOCKED and bit.band(job.x.wake_on or 0, events) > 0 then
    leave(job)
    ready(job, now)
  elseif job.state == ACTIVE then
    job.x.woken = true
    save(job)
  end
end

function start_fan_out(event, id, side, pages, cause, first)
  for page = first or 0, (pages or 0) - 1 do
    defer('RPUSH', FAN_OUTS, event .. ' ' .. page_name(id, side, page) .. ' ' .. (cause or ''))
  end
end

function free_key(job)
  local key = job.x.unique
  if key and read('HGET', K.uniques, key) == cmsgpack.pack(job.id, 0) then
    defer('HDEL', K.uniques, key)
  end
end

function start_expiry(job)
  if job.x.expires then set_timer('e' .. job.id, job.x.expires) end
end

function stop_expiry(job)
  if job.x.expires then
    set_timer('e' .. job.id, nil)
    job.x.expires = nil
  end
end

function release_all(job)
  if job.x.group then release_order(job.x.group, job.id) end
  if job.x.noted then
    defer('HDEL', K.data, job.id .. 'g')
    job.x.noted = nil
  end
  if job.x.unique then free_key(job) end
  if job.x.expires then stop_expiry(job) end
end

function cause_of(job, state)
  if job.x.stranded and job.x.cause then return job.x.cause end
  local ending = state == DEAD and 'failed: ' .. job.x.last_error or 'was cancelled'
  return 'dependency ' .. job.id .. ' ' .. ending
end

-- With an `ending`, the jobs that were made for this one are given a cause to stop.
-- Those are its children and, if it is an orphan, all that it depends on.
function release_parents(job, ending)
  local first = ending and (job.x.orphaned and 1 or job.x.first_child)
  start_fan_out('release', job.id, PARENTS, first and first - 1 or job.x.parents)
  if first then
    local cause = job.id .. ', which needed it, was ' .. ending
    start_fan_out('release', job.id, PARENTS, job.x.parents, cause, first - 1)
  end
end

function cancel(job)
  if is_kept(job.state) then return 'gone' end
  if job.state == ACTIVE or (job.x.staged and job.state == BLOCKED) then
    job.x.cancelling = true
    -- A staged job's dependants may not exist yet, so it ends only once its flow is decided.
    if job.state == ACTIVE then save(job) else enter(job, BLOCKED, job.at, FOREVER) end
    return 'cancelling'
  end
  leave(job)
  job.x.stranded = nil
  finish(job, CANCELLED)
end

function finish(job, state)
  local x = job.x
  if x.dependants and job.state ~= DEAD then
    if state == COMPLETED then
      start_fan_out('done', job.id, DEPENDANTS, x.dependants)
    else
      start_fan_out('broke', job.id, DEPENDANTS, x.dependants, cause_of(job, state))
    end
  end
  release_all(job)
  count_task(job, state == COMPLETED and COMPLETIONS or state == DEAD and DEATHS or CANCELLATIONS)
  if x.schedule then log_outcome(job, state) end
  if Q.heard then tell_handlers(job, state) end
  changed[#changed + 1] = job.id
  if state == DEAD then return enter(job, state, now) end
  if x.parents then release_parents(job, state == CANCELLED and 'cancelled') end
  add_total(state == COMPLETED and 'completed' or 'cancelled', 1)
  keep_outcome(job, state, now)
end

-- A list of outcomes needs their keeps, to tell from a score when a job ended.
-- `Q.keeps` has the latest different ones, each as a `word` of 11 characters.
function with_keep(keeps, word)  -- Inline
  return string.find(keeps, word, 1, true) and keeps or string.sub(keeps .. word, -11 * MAX_KEEPS)
end

function keep_outcome(job, state, at)
  if job.x.pins then
    enter(job, state, at, FOREVER)
  elseif at + lifetime(job) > now then
    enter(job, state, at, at + lifetime(job))
    Q.kept = Q.kept + weight_of(job)
    local keeps, word = Q.keeps or '', string.format('%11d', lifetime(job) / SECOND)
    Q.keeps = with_keep(keeps, word)
  else
    delete(job)
  end
end

function delete(job)
  local id, x = job.id, job.x
  if x.leaked then Q.floor = math.max(Q.floor, job.attempts) end
  decoded[id], rows[id], unsaved[#unsaved + 1] = nil, false, id
  if x.tags then drop_tags(id, x.tags) end
  if x.records then drop_records(id, x) end
  if x.faults then delete_faults(id, x) end
  if x.payload_size then drop_payload(id, x) end
  if x.result_size then defer('HDEL', K.data, id .. 'r') end
  if x.stream or x.log then delete_pages(job) end
  if x.parents then start_fan_out('drop', id, PARENTS, x.parents) end
  if x.dependants then start_fan_out('drop', id, DEPENDANTS, x.dependants) end
end

-- As many of the jobs as one command may delete, records and all.
function deletable(ids)
  local records = 0
  load_rows(ids)
  for n, id in ipairs(ids) do
    if records >= RECORDS_AT_ONCE then return {unpack(ids, 1, n - 1)} end
    local job = load_job(id)
    records = records + (job and (job.x.records or 0) + pages_of(job.x) or 0)
  end
  return ids
end

function remove(job, silently)
  leave(job)
  release_all(job)
  local id, x = job.id, job.x
  if not silently and not is_kept(job.state) then
    if x.dependants and job.state ~= DEAD then
      start_fan_out('broke', id, DEPENDANTS, x.dependants, 'dependency ' .. id .. ' was removed')
    end
    if x.parents then release_parents(job, 'removed') end
  end
  changed[#changed + 1] = id
  wake = true
  if job.state == ACTIVE then x.leaked = true end
  delete(job)
end

-- Gives the fields that hold them too.
function record_names(id, x, offset, limit)
  local name_fields = {}
  for n = offset, math.min(x.records or 0, offset + limit) - 1 do
    name_fields[#name_fields + 1] = id .. 'n' .. digits(n)
  end
  return name_fields[1] and read('HMGET', K.data, unpack(name_fields)) or {}, name_fields
end

function drop_records(id, x)  -- Lazy
  local names, name_fields = record_names(id, x, 0, MAX_RECORDS)
  for n = 1, #names do defer('HDEL', K.data, name_fields[n], id .. 'v' .. names[n]) end
end

-- The fields of the records that this command adds. Their writes wait, to go in one call.
new_records = {}

function has_record(id, name)
  local field = id .. 'v' .. name
  return new_records[field] or call('HEXISTS', K.data, field) == 1
end

function add_record(job, name, value)
  local id, x = job.id, job.x
  local count, field = x.records or 0, id .. 'v' .. name
  if count > 0 and has_record(id, name) then return 'taken' end
  if count >= MAX_RECORDS then return 'full' end
  defer('HSET', K.data, id .. 'n' .. digits(count), name)
  defer('HSET', K.data, field, value)
  x.records, x.weight, new_records[field] = count + 1, plus(x.weight, #value), true
  save(job)
  return 'ok'
end

function replace_record(job, name, value)
  local old = read('HGET', K.data, job.id .. 'v' .. name)
  if not old then return add_record(job, name, value) end
  defer('HSET', K.data, job.id .. 'v' .. name, value)
  job.x.weight = plus(job.x.weight, #value - #old)
  save(job)
  return 'ok'
end

-- Ids that an index lists but whose rows someone deleted by hand.
missing = {}

-- Release what such a job held. The data hash notes the group of a job that took a limited slot.
function forget_missing(id, state)
  missing[#missing + 1] = id
  local group = read('HGET', K.data, id .. 'g')
  if group then
    release_order(group, id)
    if state == ACTIVE then count_active(group, -1) end
  end
  for _, suffix in ipairs({'g', 'p', 'r'}) do defer('HDEL', K.data, id .. suffix) end
end

-- Call `visit` with each of the jobs that were read from the index of `state`.
function each_indexed(state, ids, visit)
  load_rows(ids)
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if not job then
      defer('ZREM', INDEX[state], id)
      forget_missing(id, state)
    elseif visit(job) then
      return true
    end
  end
end
