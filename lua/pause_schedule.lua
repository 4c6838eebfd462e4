#!lua flags=allow-oom
-- Pause or resume a schedule. Fields: name, digest, its next tick or 0 to pause. Reply: a verdict.
-- Uses: request, schedule_logs, schedules, store

return writing(function(name, digest, following)
  local schedule, log = load_schedule(name), load_log(name)
  if not schedule or schedule[1] ~= digest then return 'gone' end
  if following > 0 and log[3] > 0 then
    log[3], log[4], schedule[2], schedule[3] = 0, 0, following, false
    save_log(name, log)
    store_schedule(name, schedule)
  elseif following == 0 and schedule[2] < FOREVER then
    store_paused(name, schedule, log, now)
  else
    return 'stale'
  end
  return 'ok'
end)
