#!lua flags=allow-oom
-- Correct a cost. Fields: a limiter's id; the change; when it was granted.
-- Reply: the stamp, and the waiters to wake.
-- Uses: shared_limits, store

-- From the oldest entries that it may be in, which errs towards keeping cost for longer.
local function refund(log, amount, since)
  local spent, kept = log.spent or {}, {}
  for n = 1, #spent, 2 do
    local back = spent[n] >= since and math.min(spent[n + 1], amount) or 0
    amount = amount - back
    if spent[n + 1] > back then kept[#kept + 1], kept[#kept + 2] = spent[n], spent[n + 1] - back end
  end
  log.spent = kept[1] and kept
  return amount
end

return writing_limiters(function(id, change, granted_at)
  open_limiters()
  local limiter, left = load_shared(id), 0
  local r = limiter.r
  spend_shared(limiter, change, 0)
  for n, log in ipairs(r.logs) do
    if change < 0 and now < granted_at + log.window then
      left = refund(log, -change, granted_at)
      limiter.sums[n] = total_spent(log)
    end
  end
  -- Its start may not have been reported yet.
  r.credit = nonzero(math.min((r.credit or 0) + left, limiter.reserved))
  return save_shared()
end)
