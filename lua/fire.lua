#!lua
-- Fire ticks that no other worker has. Reply: for each, whether this call fired it.
-- Fields: a list of name, digest, due, next, when the job was due, whether ticks were missed, and
-- the job's options and payload if there is one.
-- Uses: admission, request, schedule_logs, schedules, store

local function fire(name, digest, due, following, at, missed, options, payload)
  local schedule = load_schedule(name)
  if not schedule or schedule[1] ~= digest or schedule[2] ~= due then return false end
  local log = load_log(name)
  if log[3] > 0 then  -- Release 0.1.0 has replaced it while it was paused.
    store_paused(name, schedule, log, log[3])
    return false
  end
  schedule[2], schedule[3] = following, false
  store_schedule(name, schedule)
  if missed then log_run(name, log, {due, MISSED, '', now, '', 1, false}) end
  if options then start_run(name, log, nonzero(at) or due, options, payload) end
  return true
end

return writing(function(ticks)
  local fired = {}
  for n, tick in ipairs(ticks) do fired[n] = fire(unpack(tick)) end
  if queue_number then save_minted() end
  return fired
end)
