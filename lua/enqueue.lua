#!lua
-- Enqueue jobs with any options.
-- Fields: runs of options and a count; if payloads were stowed, their ticket and their sizes by
--   position from 0. The payloads are the bodies, in order; a stowed one is its field instead.
-- Reply: the joined ids, and a flat list of position and admission for those not enqueued.
-- Uses: admission, minting, request, store

return unregistered() or writing(function(runs, ticket, sizes)
  local ids, unusual = {}, {}
  for _, run in ipairs(runs) do
    for _ = 1, run[2] do
      local payload, size = ARGV[#ids + 5], ticket and sizes[#ids]
      local id, admission = admit(run[1], size and {field = payload, size = size} or payload)
      if size and admission == 'duplicate' then defer('HDEL', K.data, payload) end
      if admission then unusual[#unusual + 1], unusual[#unusual + 2] = #ids, admission end
      ids[#ids + 1] = id
    end
  end
  if ticket then defer('HDEL', K.data, ticket) end
  save_minted()
  return {table.concat(ids, ' '), unusual}
end)
