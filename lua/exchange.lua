#!lua flags=allow-oom
-- Settle, do the upkeep, and claim.
-- Fields: the completions' ids, tokens and results; nacks; whether to promote; the time
--   to reap by; want; prefetch; lease; lag; whether to give waits; the settled jobs' tasks; the
--   worker's key; the limiters' answer.
-- Reply: the status, which is most of the model's `Exchanged`, and the claimed jobs' joined ids
--   and waits. Their rows are attached.
-- Uses: claiming, clock, dead, faults, leases, lifecycle, limits, links, request, schedules
-- Uses: store, tuning, upkeep

-- Whether there is work now, and the next time that brings some.
local function next_work(batch, tick)
  local more, soonest = false, tick > now and tick or FOREVER
  local times = {earliest(K.scheduled), earliest(K.timers), is_open(batch) and batch.opens or nil}
  if Q.dead then times[#times + 1] = dead_trim_time() end
  for _, time in ipairs(times) do
    if time <= now then more = true elseif time < soonest then soonest = time end
  end
  return more, soonest % FOREVER
end

local function exchange()
  local ids, tokens, results, nacks, promoting, reap_by, want, prefetch, lease, lag, timed,
    tasks, worker, answer = fields()
  note_time()
  local refused = settle(ids, tokens, results, nacks, tasks, worker)
  probe(K.scheduled, K.turns, FAN_OUTS, K.outbox, K.ticks, K.cancelled)
  local promoted, reaped, first_deadline = 0, 0, first_score(K.active)
  local has_leases, reap_due = first_deadline < FOREVER, first_deadline <= now
  if promoting then
    if earliest(K.timers) <= now then fire_timers() end
    if earliest(K.scheduled) <= now then promoted = promote() end
    if Q.sweep then sweep() end
    if Q.shifting then shift_schedules() end
  end
  if reap_due then
    reaped = reap(math.min(reap_by, now))
    reap_due = first_score(K.active) <= now
  end
  if Q.dead then trim_dead() end
  if not absent[FAN_OUTS] then fan_out() end
  local trim_due = Q.kept > 0 and trim(kept_cap())
  if is_check_due(Q.checked) then trim_due = check_sharers() or trim_due end
  local budget_due = Q.kept ~= (Q.reported or 0) and has_grown()
  if limiter_list[1] then review_touched() end

  -- Nothing starts while upkeep is behind: it may hide an expired job, or an urgent one.
  local is_behind = promoted == BATCH or reaped == BATCH
  local overdue = is_behind or earliest(K.timers) <= now
  local batch = claim(overdue and 0 or want, overdue and 0 or prefetch, lease, lag, timed, answer)

  local tick = Q.shifting and FOREVER or earliest(K.ticks)
  local more, soonest = next_work(batch, tick)
  more = more or trim_due or is_behind or Q.sweep ~= nil or Q.shifting ~= nil
  local status = {
    now, refused, batch.costly, promoted, reaped, has_leases, reap_due, trim_due, more, soonest,
    has_messages(), tick <= now, budget_due, missing, batch.wanted or false,
  }
  save_all()
  -- A worker that got all it wanted may be too busy for the next deadline: tell another.
  wake = more or (batch.count >= want and soonest > 0 and soonest <= now + SECOND)
  local is_asking = batch.wanted and batch.wanted[1] and batch.count == 0
  -- Others would only ask for the same.
  if is_asking and call('EXISTS', K.pending, K.turns) == 0 then wake = false end
  local claimed = table.concat(batch.ids, ' ')
  local memo = cmsgpack.pack(status, claimed, batch.tokens, lease)
  return reply_with(status, claimed, batch.rows, batch.bodies, batch.waits), memo
end

return once(exchange, recall_claimed)
