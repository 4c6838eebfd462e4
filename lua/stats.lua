#!lua flags=no-writes
-- Sum up the queue. Reply: now, the size of each state, totals, the packed limits of the queue and
-- of each group, kept, cap, groups, schedules, the limit on dead jobs, the totals of the claims
-- that were given back, the runs that were suspended.
-- Uses: limits, queries, request, rows, store

return reading(function()
  local sizes = {}
  for state, key in pairs(INDEX) do sizes[state] = call('ZCARD', key) - lapsed_in(state) end
  sizes[PENDING] = pending_count()
  local own, defaults = unpack(queue_limits())
  return {
    now, sizes, totals(), cmsgpack.pack(own), cmsgpack.pack(defaults), Q.kept, kept_cap(),
    call('ZCARD', K.backlog), call('ZCARD', K.ticks), Q.dead or {}, returned_totals(),
    Q.suspended or 0,
  }
end)
