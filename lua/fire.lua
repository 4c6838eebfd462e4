#!lua
-- Fire ticks that no other worker has. Reply: for each, whether this call fired it.
-- Fields: a list of name, digest, due, next, and the job's options and payload if there is one.
-- Uses: admission, request, schedules

return writing(function(ticks)
  local fired = {}
  for n, tick in ipairs(ticks) do
    local name, digest, due, following, options, payload = unpack(tick)
    local schedule = load_schedule(name)
    fired[n] = schedule ~= nil and schedule[1] == digest and schedule[2] == due
    if fired[n] then
      schedule[2], schedule[3] = following, false
      store_schedule(name, schedule)
      if options then admit(options, payload) end
    end
  end
  if queue_number then save_minted() end
  return fired
end)
