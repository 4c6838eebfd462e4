#!lua flags=no-writes
-- Read the newest samples. Fields: how many; a step, of which only the first sample is wanted;
--   whether they are those of the claims that were given back.
-- Reply: each as msgpack, oldest first.
-- Uses: request, store, tuning

return reading(function(limit, step, returned)
  local samples = call('LRANGE', returned and K.returns or K.history, digits(-limit), '-1')
  if step <= SAMPLE_EVERY then return samples end
  local found, low = {}, 1
  while samples[low] do
    local time = cmsgpack.unpack(samples[low])[1]
    local ends = time - time % step + step
    local high = math.min(low + step / SAMPLE_EVERY, #samples + 1)  -- A period has one at most.
    local middle = high - 1  -- Most have one.
    found[#found + 1], low = samples[low], low + 1
    while low < high do
      if cmsgpack.unpack(samples[middle])[1] < ends then low = middle + 1 else high = middle end
      middle = math.floor((low + high) / 2)
    end
  end
  return found
end)
