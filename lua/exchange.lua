#!lua flags=allow-oom
-- Settle, do the upkeep, and claim.
-- Fields: the completions' ids, tokens and results; setbacks; whether to promote; the time
--   to reap by; want; ahead; lease; lag; whether to give waits.
-- Reply: the news (now, refused, costly, promoted, reaped, lapsed, trimming, more, wake, mail,
--   ticking, missing), and the claimed jobs' joined ids and waits. Their rows are attached.
-- Uses: claiming, lanes, lifecycle, links, request, settling, store, upkeep

-- Whether there is work now, and the next time that brings some.
local function look_ahead(opens, tick)
  local more, soonest = false, tick > now and tick or FOREVER
  for _, time in ipairs({earliest(K.scheduled), earliest(K.timers), is_open() and opens or nil}) do
    if time <= now then more = true elseif time < soonest then soonest = time end
  end
  return more, soonest % FOREVER
end

local function exchange()
  local ids, tokens, results, setbacks, promoting, reap_by, want, ahead, lease, lag, timed =
    fields()
  local refused = settle(ids, tokens, results, setbacks)
  probe(K.scheduled, K.turns, K.walks, K.outbox, K.ticks, K.cancelled)
  local promoted, reaped, lapsed = 0, 0, first_score(K.active) <= now
  if promoting then
    if earliest(K.timers) <= now then fire_timers() end
    if earliest(K.scheduled) <= now then promoted = promote() end
    if Q.sweep then sweep() end
  end
  if lapsed then
    reaped = reap(math.min(reap_by, now))
    lapsed = first_score(K.active) <= now
  end
  if not absent[K.walks] then walk() end
  local untrimmed = Q.kept > 0 and trim()
  if lane_list[1] then review_touched() end

  -- Nothing starts while upkeep is behind: it may hide an expired job, or an urgent one.
  local is_behind = promoted == BATCH or reaped == BATCH
  local overdue = is_behind or earliest(K.timers) <= now
  local haul = claim(overdue and 0 or want, overdue and 0 or ahead, lease, lag, timed)

  local tick = earliest(K.ticks)
  local more, soonest = look_ahead(haul.opens, tick)
  more = more or untrimmed or is_behind or Q.sweep ~= nil
  local news = {
    now, refused, haul.costly, promoted, reaped, lapsed, untrimmed, more, soonest, has_mail(),
    tick <= now, missing,
  }
  commit()
  -- A worker that got all it wanted may be too busy for the next deadline: tell another.
  wake = more or (haul.count >= want and soonest > 0 and soonest <= now + SECOND)
  local claimed = table.concat(haul.ids, ' ')
  local memo = cmsgpack.pack(news, claimed, haul.tokens)
  return reply_with(news, claimed, haul.rows, haul.bodies, haul.waits), memo
end

return once(exchange, recall_haul)
