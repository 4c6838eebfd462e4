-- Each schedule's latest runs. echomq/model/schedule_logs.py has the rules.
--
-- A log is a msgpack array: runs, failures, paused, anchor. A run is an array too: at, outcome, id,
-- ended, error, ticks, manual. Its outcome is a state's letter, SKIPPED, MISSED or ''.
-- Uses: rows, store, tuning

SKIPPED = 'k'
MISSED = 'm'

function load_log(name)
  local packed = read('HGET', K.data, '@' .. name)
  return packed and cmsgpack.unpack(packed) or {{}, 0, 0, 0}
end

function save_log(name, log)
  local all, older, failed = log[1], #log[1] - RECENT_RUNS, 0
  for n = older, 1, -1 do
    if all[n][2] == DEAD and failed < OLDER_FAILURES then
      failed = failed + 1
    else
      table.remove(all, n)
    end
  end
  defer('HSET', K.data, '@' .. name, cmsgpack.pack(log))
end

function drop_log(name)
  defer('HDEL', K.data, '@' .. name)
  defer('ZREM', K.failing, name)
end

function log_run(name, log, run)
  local last = log[1][#log[1]]
  if run[2] ~= '' and last and last[2] == run[2] and last[3] == run[3] then
    last[4], last[6] = run[4], last[6] + 1
  else
    table.insert(log[1], run)
  end
  save_log(name, log)
end

function short_error(job)
  return string.sub(job.x.last_error or '', 1, RUN_ERROR)
end

function run_of(job, log)
  local all, at, place = log[1], job.x.tick or now, nil
  for n, run in ipairs(all) do
    if run[3] == job.id and run[2] ~= SKIPPED then return run end
    place = place or run[1] > at and n
  end
  local run = {at, '', job.id, 0, '', 1, not job.x.tick}
  table.insert(all, place or #all + 1, run)
  return run
end

function log_outcome(job, state)  -- Lazy
  local name = job.x.schedule
  if job.state == DEAD or read('HEXISTS', K.schedules, name) == 0 then return end
  local log = load_log(name)
  local run = run_of(job, log)
  run[2], run[4], run[5] = state, now, state == COMPLETED and '' or short_error(job)
  if state == DEAD then
    log[2] = log[2] + 1
    defer('ZADD', K.failing, '0', name)
  elseif state == COMPLETED and log[2] > 0 then
    log[2] = 0
    defer('ZREM', K.failing, name)
  end
  save_log(name, log)
end
