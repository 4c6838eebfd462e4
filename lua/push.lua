#!lua
-- Enqueue plain jobs: no option but `keep`. Other languages' producers call this one.
-- ARGV[4]: keep, in seconds. ARGV[5+]: the payloads.
-- Reply: the ids, with spaces between; or an error, if they do not all fit the queue's cap.
-- Uses: admission, request, rows, store

local keep = tonumber(ARGV[4])
if not (keep and keep >= 0 and keep < 2 ^ 32 and keep % 1 == 0 and #ARGV > 4 and #ARGV <= 1004) then
  return redis.error_reply('ECHOMQ_ARGUMENTS push takes whole seconds and 1 to 1000 payloads')
end

return unregistered() or once(function()
  if queue_cap then
    -- Producers list this script's keys by hand, so it can have no more.
    local grouped = string.sub(K.pending, 1, -8) .. 'grouped'
    local pending = call('ZCARD', K.pending) + call('ZCARD', grouped)
    if pending + #ARGV - 4 > queue_cap then
      return redis.error_reply(string.format('ECHOMQ_FULL %d %d', queue_cap, pending)), false
    end
  end
  local ids, new_rows, entries, bodies = {0}, {0, 0}, {0, 0}, nil  -- Sized for one job.
  local plain_head = struct.pack(HEAD, PENDING, 0, now, keep, 0, 0)
  for n = 1, #ARGV - 4 do
    local id, payload = mint(), ARGV[n + 4]
    local row
    if #payload > INLINE then
      local extras = cmsgpack.pack({['payload_size'] = #payload})
      bodies = bodies or {}
      row = struct.pack(HEAD, PENDING, 0, now, keep, #extras, 0) .. extras
      bodies[#bodies + 1], bodies[#bodies + 2] = id .. 'p', payload
    else
      row = plain_head .. payload
    end
    ids[n], new_rows[n * 2 - 1], new_rows[n * 2] = id, id, row
    entries[n * 2 - 1], entries[n * 2] = '0', id
  end
  if bodies then call('HSET', K.data, unpack(bodies)) end
  call('HSET', K.rows, unpack(new_rows))
  call('ZADD', K.pending, unpack(entries))
  save_minted()
  wake = true
  return ids[2] and table.concat(ids, ' ') or ids[1]
end)
