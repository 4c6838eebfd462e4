#!lua
-- Enqueue jobs with any options.
-- Fields: runs of options and a count; if payloads were uploaded, the upload's id and their sizes
--   by position from 0. The payloads are the bodies, in order; an uploaded one is its field.
-- Reply: the joined ids, and a flat list of position and admission for those not enqueued.
-- Uses: admission, request, store

return unregistered() or writing(function(runs, upload, sizes)
  local ids, unusual = {}, {}
  for _, run in ipairs(runs) do
    for _ = 1, run[2] do
      local payload, size = ARGV[#ids + 5], upload and sizes[#ids]
      local id, admission = admit(run[1], size and {field = payload, size = size} or payload)
      if size and admission == 'duplicate' then defer('HDEL', K.data, payload) end
      if admission then unusual[#unusual + 1], unusual[#unusual + 2] = #ids, admission end
      ids[#ids + 1] = id
    end
  end
  if upload then defer('HDEL', K.data, upload) end
  save_minted()
  return {table.concat(ids, ' '), unusual}
end)
