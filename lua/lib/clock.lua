-- When the server's clock steps back. echomq/model/clock.py has the rules.
--
-- `Q.stepped` is the sum of all such steps. A group's stored times are that much ahead of the
-- clock, so a step moves them all at once.
-- Uses: history, limits, request, store, tuning

function shift(step)  -- Lazy
  local least = now + SHIFTED_LEASE
  local leases = scored_from(K.active, least + 1, MAX_SHIFTED_LEASES)
  for n = 1, #leases, 2 do
    defer('ZADD', K.active, digits(math.max(leases[n + 1] - step, least)), leases[n])
  end
  flush(K.active)
  local timers = scored_from(K.timers, now + 1, MAX_SHIFTED_LEASES)
  for n = 1, #timers, 2 do  -- Named limiters keep their own time, so they are asked again.
    if string.find(timers[n], '^[lm]') then set_timer(timers[n], now) end
  end
  flush(K.timers)
  shift_limiter(Q.own, -step)
  shift_samples()
  Q.stepped, Q.sweep, Q.shifting, wake = plus(Q.stepped, step), '', {step, 0}, true
end

function note_time()
  local step = (Q.latest or 0) - now
  if step >= LEAST_STEP then shift(step) end
  if step >= LEAST_STEP or step <= -LEAST_STEP then Q.latest = now end
end
