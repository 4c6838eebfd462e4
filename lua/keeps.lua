#!lua flags=no-writes
-- For how long a state's outcomes are kept. Fields: its letter.
-- Reply: the keeps that the queue has noted and those of a sample, in microseconds, with repeats.
-- Uses: request, rows, store, tuning

return reading(function(state)
  local key, keeps = INDEX[state], {}
  local function below(score) return call('ZCOUNT', key, '-inf', '(' .. digits(score)) end
  local first, stop, seen = below(now + 1), below(FOREVER), {}
  local function sample(rank)
    if rank < first or rank >= stop or seen[rank] then return end
    local entry = call('ZRANGE', key, digits(rank), digits(rank), 'WITHSCORES')
    local row = stored_row(entry[1])
    seen[rank] = true
    if row then keeps[#keeps + 1] = entry[2] - select(3, struct.unpack(LEASE_HEAD, row)) end
  end
  for seconds in string.gmatch(Q.keeps or '', '%d+') do keeps[#keeps + 1] = seconds * SECOND end
  for n = 0, SAMPLED_KEEPS do sample(first + math.floor((stop - 1 - first) * n / SAMPLED_KEEPS)) end
  for n = 0, SAMPLED_KEEPS - 1 do sample(below(now + 3 ^ n * SECOND)) end
  return keeps
end)
