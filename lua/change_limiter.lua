#!lua flags=allow-oom
-- Change a named limiter. Fields: its id; a list of field and value, where no value clears the
--   field; a hold. Reply: the stamp, and the waiters to wake.
-- Uses: shared_limits, store

return writing_limiters(function(id, changes, hold)
  open_limiters()
  local limiter = load_shared(id)
  local r = limiter.r
  for _, change in ipairs(changes) do
    local field = change[1]
    r[field] = change[2]
    if limiter.base == limiter and (field == 'concurrency' or field == 'rates') then
      r.is_defined = true
    end
  end
  if hold > 0 then r.held = math.max(r.held or 0, now + hold) end
  apply_rules(limiter)
  return save_shared()
end)
