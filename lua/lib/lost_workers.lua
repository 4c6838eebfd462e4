-- Workers whose listings ran out. They are a ring of fields in `meta`: an id, then its presence.
-- Uses: request, store, tuning

function lost_field(number)
  return 'lost ' .. number % MAX_LOST_WORKERS
end

function lose_worker(id)
  local presence = read('HGET', K.workers, id)
  if not presence then return end
  call('HSET', K.meta, lost_field(Q.losses or 0), cmsgpack.pack(id) .. presence)
  defer('HDEL', K.workers, id)
  Q.losses = plus(Q.losses, 1)
end

-- By field: id, until, version, info.
function lost_workers()
  local names, found = {}, {}
  for n = 1, math.min(Q.losses or 0, MAX_LOST_WORKERS) do names[n] = lost_field(n - 1) end
  for n, packed in ipairs(names[1] and call('HMGET', K.meta, unpack(names)) or {}) do
    found[names[n]] = packed and {cmsgpack.unpack(packed)} or nil
  end
  return found
end

function forget_loss(id)
  for field, presence in pairs(lost_workers()) do
    if presence[1] == id then call('HDEL', K.meta, field) end
  end
end

function is_lost(listed_until)
  return listed_until <= now and now < listed_until + LOST_FOR
end
