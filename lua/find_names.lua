#!lua flags=no-writes
-- Look through some groups or schedules. Fields: their kind, a pattern for names, a cursor or ''.
-- Reply: the names that match, the next cursor or '', and how many there are to look through.
-- Uses: indexes, limits, request, store, tuning

return reading(function(kind, pattern, cursor)
  local found, test = {}, kind == 'stopped' and stopped_until or kind == 'limited' and is_limited
  local function visit(name, packed)
    if not test or test(unpack_limiter(name, packed)) then found[#found + 1] = name end
  end
  local command, key, size = 'HSCAN', K.groups, 'HLEN'
  if kind == 'schedules' then command, key, size = 'ZSCAN', K.ticks, 'ZCARD' end
  local following = scan_step(
    command, key, cursor ~= '' and cursor, NAMES_AT_ONCE, visit, 'MATCH', pattern)
  return {found, following or '', call(size, key)}
end)
