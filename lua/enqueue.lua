#!lua
-- Enqueue jobs with any options.
-- Fields: runs of options and a count; optionally, the sizes of stowed payloads by position from 0.
--   The payloads are the bodies, in order, but one that is stowed is its field of the data hash.
-- Reply: the joined ids, and a flat list of position and admission for those not enqueued.

local stowed = {}
for position, size in pairs(select(2, fields()) or {}) do
  stowed[position] = {field = ARGV[position + 5], size = size}
end

local reply = unregistered() or writing(function(runs)
  local ids, unusual = {}, {}
  for _, run in ipairs(runs) do
    for _ = 1, run[2] do
      local id, admission = admit(run[1], stowed[#ids] or ARGV[#ids + 5])
      if admission then unusual[#unusual + 1], unusual[#unusual + 2] = #ids, admission end
      if admission ~= 'duplicate' then stowed[#ids] = nil end
      ids[#ids + 1] = id
    end
  end
  save_minted()
  return {table.concat(ids, ' '), unusual}
end)

for _, spare in pairs(stowed) do call('HDEL', K.data, spare.field) end
return reply
