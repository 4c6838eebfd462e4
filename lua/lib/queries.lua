-- Pages of jobs.
-- Uses: request, rows, store, tuning

function range_of(key, offset, limit)
  if limit <= 0 then return {} end
  return call('ZRANGE', key, digits(offset), digits(offset + limit - 1))
end

-- The members of `count` entries from `first` on, and 0; or one from each equal part, and `count`.
function sample_of(key, first, count)
  if count <= SAMPLED then return range_of(key, first, count), 0 end
  local members = {}
  for n = 0, SAMPLED - 1 do
    local offset = math.floor((n * count + (math.floor(count / 2) + n * SCATTER) % count) / SAMPLED)
    members[n + 1] = range_of(key, first + offset, 1)[1]
  end
  return members, count
end

function ids_in(state, offset, limit)
  local ids = range_of(INDEX[state], offset, limit)
  if state == PENDING and #ids < limit then
    local skipped = math.max(offset - call('ZCARD', K.pending), 0)
    for _, member in ipairs(range_of(K.grouped, skipped, limit - #ids)) do
      ids[#ids + 1] = string.sub(member, -14)
    end
  end
  return ids
end

-- How many outcomes at the head of an index only wait to be trimmed.
function lapsed_in(state)
  return is_kept(state) and call('ZCOUNT', INDEX[state], '-inf', digits(now)) or 0
end

function has_lapsed(job)
  return is_kept(job.state) and not job.x.pins and job.at + lifetime(job) <= now
end

-- Those of some active jobs whose leases have run out. It reads the expired leases or the live
-- ones, whichever are fewer; only if there are thousands of both may it miss some.
function expired_among(ids)  -- Lazy
  local count, most = call('ZCOUNT', K.active, '-inf', digits(now)), 16 * BATCH
  local live = call('ZCARD', K.active) - count
  local by_live, listed, expired = live < count and live <= most, {}, {}
  local skip, length = by_live and count or 0, by_live and live or math.min(count, most)
  for _, id in ipairs(range_of(K.active, skip, length)) do listed[id] = true end
  for _, id in ipairs(ids) do
    if (listed[id] or false) ~= by_live then expired[#expired + 1] = id end
  end
  return expired
end

-- Replies with the joined ids; a row, or false, for as many as fit; and the ids of expired leases.
function page_of_jobs(ids, payloads, results)
  local found, bodies, active, size = {}, {}, {}, 0
  load_rows(ids)
  for n, id in ipairs(ids) do
    if size >= BYTES then break end
    local job = load_job(id)
    found[n] = job and not has_lapsed(job) and rows[id] or false
    if found[n] and job.state == ACTIVE then active[#active + 1] = id end
    if found[n] and payloads then
      size = size + payload_size(job)
      list_payload(bodies, id, job.x)
    end
    if found[n] and results then
      size = size + result_size(job)
      if job.x.result_size then list_body(bodies, id .. 'r', job.x.result_size) end
    end
  end
  if bodies[1] then attach_bodies(bodies) end
  return {table.concat(ids, ' ', 1, #found), found, active[1] and expired_among(active) or active}
end

function totals()
  return {Q.completed, Q.cancelled, Q.failed, Q.claimed, Q.waited}
end

function returned_totals()
  return {0, 0, 0, Q.returned or 0, Q.returned_wait or 0}
end

function pending_count()
  return call('ZCARD', K.pending) + call('ZCARD', K.grouped)
end
