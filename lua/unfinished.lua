#!lua flags=no-writes
-- List the jobs that have no outcome. Fields: how many of each state at most.
-- Reply: each state's letter, and its joined ids.
-- Uses: queries, request, rows, store, tuning

return reading(function(limit)
  local found = {}
  limit = math.min(limit, 8 * BATCH)
  for _, state in ipairs({SCHEDULED, BLOCKED, PENDING, ACTIVE, DEAD}) do
    local offset = state == DEAD and math.max(call('ZCARD', K.dead) - limit, 0) or 0
    found[state] = table.concat(ids_in(state, offset, limit), ' ')
  end
  return found
end)
