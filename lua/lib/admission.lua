-- Admitting jobs. Options are a map that leaves out whatever is at its default.
-- Uses: lifecycle, minting, reading, request, rows, store

function create(id, options, payload)
  local expires = options.expires_in and now + options.expires_in or options.expires_at
  local job = {
    id = id, state = PENDING, attempts = options.id and Q.floor or 0, at = now,
    keep = options.keep or 0, result = '', payload = payload,
    x = {group = options.group, priority = options.priority, cost = options.cost},
  }
  job.x.expires = expires
  if type(payload) == 'table' or #payload > INLINE then set_payload(job, payload) end
  return job
end

function due_of(options)
  return math.max(now + (options.delay or 0), options.at or 0)
end

function key_owner(key)
  local record = read('HGET', K.uniques, key)
  if not record then return nil end
  local owner, ends = cmsgpack.unpack(record)
  local job = ends == 0 and load_job(owner)
  if ends > now or (job and (job.x.expires or FOREVER) > now) then return owner end
  set_timer('t' .. key, nil)
end

function take_key(key, id, ends)
  defer('HSET', K.uniques, key, cmsgpack.pack(id, ends or 0))
  if ends then set_timer('t' .. key, ends) end
end

-- For a dead job that is to live again. False if another job has its key.
function retake_key(job)
  local key = job.x.unique
  if key and key_owner(key) then return false end
  if key then take_key(key, job.id, nil) end
  return true
end

-- Gives the id, and the admission if it is not the usual one.
function admit(options, payload)
  local old = options.id and load_job(options.id)
  if old then
    if not has_lapsed(old) then return options.id, 'duplicate' end
    leave(old)
    delete(old)
  end
  local key, due = options.unique, due_of(options)
  local owner = key and key_owner(key)
  if owner then
    local job = options.debounce and load_job(owner)
    if not (job and job.x.latest) then return owner, 'duplicate' end
    leave(job)
    set_payload(job, payload)
    ready(job, math.min(due, job.x.latest))
    return owner, 'replaced'
  end
  if options.id_node == queue_number then horizon = math.max(horizon, options.id_ms) end
  local job = create(options.id or mint(), options, payload)
  if key and options.throttle then
    take_key(key, job.id, now + options.throttle)
  elseif key then
    take_key(key, job.id, nil)
    job.x.unique, job.x.latest = key, options.debounce and now + options.debounce
  end
  start_expiry(job)
  ready(job, math.min(due, job.x.latest or due))
  return job.id
end
