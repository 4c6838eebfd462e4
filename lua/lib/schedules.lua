-- Recurring jobs. A record is msgpack: digest, due, fresh, declared, spec.
-- `fresh` may also be 'shifted', which workers of 0.1.0 take to be true.
-- A paused schedule is due at FOREVER, so that they do not fire it either.
-- Uses: admission, request, rows, schedule_logs, store, tuning

function load_schedule(name)
  local packed = read('HGET', K.schedules, name)
  if packed then return cmsgpack.unpack(packed) end
end

function store_schedule(name, schedule)
  defer('HSET', K.schedules, name, cmsgpack.pack(schedule))
  defer('ZADD', K.ticks, digits(schedule[2]), name)
  wake = true
end

function store_paused(name, schedule, log, since)
  log[3], log[4], schedule[2], schedule[3] = since, schedule[2], FOREVER, false
  save_log(name, log)
  store_schedule(name, schedule)
end

-- Each comes as name, digest, spec. An unchanged one keeps its next tick.
function put_schedules(schedules, declared)
  for _, new in ipairs(schedules) do
    local name, digest, spec = unpack(new)
    local schedule = load_schedule(name)
    local log = schedule and schedule[1] ~= digest and load_log(name)
    if not schedule then drop_log(name) end  -- Release 0.1.0 deletes a schedule without it.
    if not schedule or log then schedule = {digest, now, true} end
    schedule[4], schedule[5] = declared, spec
    if log and log[3] > 0 then
      store_paused(name, schedule, log, log[3])
    else
      store_schedule(name, schedule)
    end
  end
end

function drop_schedules(names)
  local dropped = 0
  for _, name in ipairs(names) do
    dropped = dropped + read('HDEL', K.schedules, name)
    defer('ZREM', K.ticks, name)
    drop_log(name)
  end
  return dropped
end

-- `tick` is nil for a run by hand. Gives what `admit` does.
function start_run(name, log, tick, options, payload)
  local id, admission = admit(options, payload)
  if not admission then
    local x = load_job(id).x
    x.schedule, x.tick = name, tick
    log_run(name, log, {tick or now, '', id, 0, '', 1, not tick})
  elseif tick then
    log_run(name, log, {tick, SKIPPED, id, now, '', 1, false})
  end
  return id, admission
end

function shift_schedules()  -- Lazy
  local step, from = unpack(Q.shifting)
  local ticks = read('ZRANGEBYSCORE', K.ticks, digits(math.max(from, now + 1)), digits(FOREVER - 1),
    'WITHSCORES', 'LIMIT', '0', BATCH)
  for n = 1, #ticks, 2 do
    local schedule = load_schedule(ticks[n])
    schedule[2], schedule[3] = schedule[2] - step, schedule[3] or 'shifted'
    store_schedule(ticks[n], schedule)
  end
  Q.shifting = #ticks == BATCH * 2 and {step, tonumber(ticks[#ticks])} or nil
end
