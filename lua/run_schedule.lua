#!lua
-- Admit a schedule's job now. Fields: name, digest, the job's options and payload.
-- Reply: the id and the admission, or false if the schedule has changed or is gone.
-- Uses: admission, request, schedule_logs, schedules

return writing(function(name, digest, options, payload)
  if (load_schedule(name) or {})[1] ~= digest then return false end
  local id, admission = start_run(name, load_log(name), nil, options, payload)
  save_minted()
  return {id, admission or 'enqueued'}
end)
