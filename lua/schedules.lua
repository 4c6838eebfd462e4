#!lua flags=no-writes
-- Read the named schedules or, with no names, a page from the next to tick on.
-- Fields: offset, limit, whether only those due, names.
-- Reply: the time, and a list of name and record.
-- Uses: queries, request, schedules, store, tuning

return reading(function(offset, limit, only_due, names)
  local found, size = {}, 0
  for _, name in ipairs(names[1] and names or range_of(K.ticks, offset, math.min(limit, BATCH))) do
    local schedule = load_schedule(name)
    if schedule and size < BYTES and not (only_due and schedule[2] > now) then
      found[#found + 1], size = {name, schedule}, size + #schedule[5]
    elseif schedule and not names[1] then
      break
    end
  end
  return {now, found}
end)
