#!lua
-- Enqueue jobs with any options.
-- Fields: runs of options and a count; what to do when full; if payloads were uploaded, the
--   upload's id and their sizes by position from 0. The payloads are the bodies, in order; an
--   uploaded one is its field. In place of a run, a number repeats the run at that position.
-- Reply: the joined ids; a flat list of position and admission for those that added no job; and,
--   if any had no room, a flat list of position and refusal.
-- Uses: admission, backpressure, needs, request, rows, store

-- Only another language's producer can fail this, so the model has no such check.
local given_runs = fields()
for _, run in ipairs(given_runs) do
  local fault
  if type(run) ~= 'table' then
    fault = type(given_runs[run]) ~= 'table' and 'a number must be the position of a run'
  elseif run[1].needs or run[1].costs then
    fault = fault_in_needs(run[1].needs, run[1].costs)
  end
  if fault then return redis.error_reply('ECHOMQ_ARGUMENTS ' .. fault) end
end

return unregistered() or writing(function(runs, when_full, upload, sizes)
  local ids, unusual, refused, position = {}, {}, nil, 0
  local check = has_caps() and when_full ~= 'admit' and refusal_of_job
  local prefixes = {}
  for _, run in ipairs(runs) do
    if type(run) == 'number' then run = runs[run] end
    local prefix = prefixes[run]
    if prefix == nil then
      prefix = not (check or upload) and row_prefix(run[1])
      prefixes[run] = prefix
    end
    for _ = 1, run[2] do
      local payload, size = ARGV[position + 5], upload and sizes[position]
      local id, admission
      if prefix and #payload <= INLINE then
        id = admit_alike(run[1], prefix, payload)
        ids[#ids + 1] = id
      elseif not (refused and when_full == 'stop') then
        local given = size and {field = payload, size = size} or payload
        id, admission = admit(run[1], given, nil, check)
        if admission then
          refused = refused or not id and {} or nil
          local list = id and unusual or refused
          list[#list + 1], list[#list + 2] = position, admission
        end
        ids[#ids + 1] = id or when_full ~= 'stop' and '-' or nil
      end
      if size and (not id or admission == 'duplicate') then defer('HDEL', K.data, payload) end
      position = position + 1
    end
  end
  if upload then defer('HDEL', K.data, upload) end
  save_minted()
  return {table.concat(ids, ' '), unusual, refused}
end)
