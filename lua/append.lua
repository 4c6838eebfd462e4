#!lua
-- Append to jobs' streams and logs. Reply: a verdict for each part.
-- Fields: parts, each an id, token, channel, counts of the entries before it and in it, and data.
-- Uses: lifecycle, request, rows, store, streams, tuning

local function append(job, part)
  local id, x, channel, after, length, data = job.id, job.x, unpack(part, 3)
  local stored, pages, size = unpack(x[channel] or {0, 0, 0})
  if after ~= stored then return after + length <= stored and 'ok' or 'stale' end
  data = body(data)
  if size + #data > (channel == 'log' and MAX_LOG or MAX_STREAM) then return 'full' end
  if pages_of(x) == 0 then
    -- An earlier job with this id may have left pages.
    if call('ZADD', K.sharers, '0', PAGES_KEY .. id) == 0 then delete_orphaned_pages(id) end
    Q.checked = Q.checked or now
  end
  local page, weight = pages > 0 and call('HGET', K.data, page_field(id, channel, pages)), #data
  if not page or #page - 4 >= PAGE_BYTES then
    page, pages, weight = struct.pack('>I4', after), pages + 1, weight + PAGE_WEIGHT
  end
  call('HSET', K.data, page_field(id, channel, pages), page .. data)
  x[channel], x.weight = {after + length, pages, size + #data}, plus(x.weight, weight)
  save(job)
  if channel == 'stream' then changed[#changed + 1] = id end
  return 'ok'
end

return writing(function(parts) return each_fenced(parts, append) end)
