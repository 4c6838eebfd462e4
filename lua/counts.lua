#!lua flags=no-writes
-- Count a state's jobs by score. Fields: its letter, and rising bounds.
-- Reply: how many there are from each bound up to but not the next.
-- Uses: request, rows, store

return reading(function(state, bounds)
  local counts = {}
  for n = 2, #bounds do
    counts[n - 1] = call('ZCOUNT', INDEX[state], digits(bounds[n - 1]), '(' .. digits(bounds[n]))
  end
  return counts
end)
