#!lua
-- Apply the writes that have no receipt. echomq/model/receipts.py has the rules.
-- Fields: the sender's mark; a list of options; a list of key, id, the number of its options,
--   payload, staged, tolerant, pages of parents, pages of dependants; the joined ids to open;
--   the latest millisecond in the ids.
-- Reply: the mark, whether the sender's is stale, and a flat list of position and receipt for the
--   writes that were not enqueued as asked. Such a receipt is an id and an admission. Last, a
--   flat list of position and refusal for the jobs that had no room.
-- Uses: admission, backpressure, links, request, rows, store

local function apply(all_options, _, wanted, number, payload, staged, tolerant, parents, dependants)
  local id, admission = wanted, nil
  local check = has_caps() and refusal_of_job
  if not payload then
    local job = load_job(id)
    if job then link(job, parents, dependants) end
  elseif staged then
    local full = check and check(all_options[number].group)
    if full then return nil, full end
    id = load_job(wanted) and mint() or wanted
    stage(id, all_options[number], body(payload), tolerant)
  else
    id, admission = admit(all_options[number], body(payload), wanted, check)
    if not id then return nil, admission end
  end
  return (admission or id ~= wanted) and id .. (admission or 'enqueued') or ''
end

return unregistered() or writing(function(mark, all_options, writes, opens, latest)
  if mark < (Q.deleted_mark or 0) or mark > (Q.mark or 0) then
    return {Q.mark or 0, true, {}, {}}
  end
  local keys, ids, made, unusual, refused = {}, {}, {}, {}, {}
  for n, write in ipairs(writes) do keys[n], ids[n] = write[1], write[2] end
  given_ms = math.max(given_ms, latest)
  load_rows(ids)
  for n, stored in ipairs(keys[1] and call('HMGET', K.receipts, unpack(keys)) or keys) do
    local receipt, full = stored or made[keys[n]], nil
    if not receipt then
      receipt, full = apply(all_options, unpack(writes[n], 1, 8))
      made[keys[n]] = receipt
      if receipt then defer('HSET', K.receipts, keys[n], receipt) end
    end
    local list = full and refused or unusual
    if receipt ~= '' then list[#list + 1], list[#list + 2] = n - 1, full or receipt end
  end
  ids = split_ids(opens)
  load_rows(ids)
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if job and job.x.staged then apply_event('open', id, '', '-') end
  end
  save_minted()
  return {Q.mark or 0, false, unusual, refused}
end)
