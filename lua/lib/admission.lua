-- Admitting jobs and minting ids. Options are a map that leaves out whatever is at its default.
-- Uses: lifecycle, queries, request, rows, store, tags

function create(id, options, payload)
  local expires = options.expires_in and now + options.expires_in or options.expires_at
  local job = {
    id = id, state = PENDING, attempts = options.id and Q.floor or 0, at = now,
    keep = options.keep or 0, result = '', payload = payload,
    x = {group = options.group, priority = options.priority, cost = options.cost},
  }
  job.x.expires, job.x.depth = expires, options.depth
  if type(payload) == 'table' or #payload > INLINE then set_payload(job, payload) end
  if options.tags then set_tags(job, options.tags) end
  if options.needs then set_needs(job.x, options.needs, options.costs) end
  return job
end

function due_of(options)
  return math.max(now + (options.delay or 0), options.at or 0)
end

function stage(id, options, payload, tolerant)
  local job = create(id, options, payload)
  job.x.waiting, job.x.tolerant, job.x.staged, job.x.hears = 1, tolerant or nil, true, '-'
  if options.delay or options.at then job.x.due = due_of(options) end
  enter(job, BLOCKED, now)
  return job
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

-- Gives the id, and the admission if it is not the usual one. If `check` refuses a new job's
-- group, it gives no id, and the refusal.
function admit(options, payload, wanted, check)
  local old = options.id and load_job(options.id)
  if old and not has_lapsed(old) then return options.id, 'duplicate' end
  local key, due = options.unique, due_of(options)
  local owner = key and key_owner(key)
  local full = check and not owner and check(options.group)
  if full then return nil, full end
  if old then
    leave(old)
    delete(old)
  end
  if owner then
    local job = options.debounce and load_job(owner)
    if not (job and job.x.latest) then return owner, 'duplicate' end
    leave(job)
    set_payload(job, payload)
    set_tags(job, options.tags)
    if options.needs or job.x.needs then set_needs(job.x, options.needs, options.costs) end
    ready(job, math.min(due, job.x.latest))
    return owner, 'replaced'
  end
  if options.id_node == queue_number then given_ms = math.max(given_ms, options.id_ms) end
  if wanted and load_job(wanted) then wanted = nil end
  local job = create(options.id or wanted or mint(), options, payload)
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

-- For jobs that only have to be stored and listed: how their rows begin. Else false.
function row_prefix(options)
  for name in pairs(options) do
    if name ~= 'keep' and name ~= 'group' and name ~= 'priority' and name ~= 'cost' then
      return false
    end
  end
  return pack_row(create('', options, ''))
end

-- What `admit` does for such a job, with no table made for it.
function admit_alike(options, prefix, payload)
  local id = mint()
  rows[id], unsaved[#unsaved + 1] = prefix .. payload, id
  list_pending(id, options.group, 0 - (options.priority or 0), now)
  wake = true
  return id
end

-- A Snowflake id has 63 bits and a Lua number 53, so it is divided in two halves once, and
-- later ids count up its last digit.
BASE62 = '0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz'

-- The last id, as its first 13 characters and the value of its last digit; its milliseconds and
-- sequence; and the latest millisecond of any id that a caller brought and this queue could mint.
MINTED = '>c13Bddd'
id_prefix, last_digit, minted_ms, sequence, given_ms = struct.unpack(
  MINTED, not is_other_format and meta[4] or struct.pack(MINTED, 'JOB0000000000', 0, -1, 0, -1))

clock_ms = now < EPOCH_MS * 1000 and 0 or (now - now % 1000) / 1000 - EPOCH_MS

function encode_id()
  local half, byte = 916132832, string.byte  -- 62^5
  local rest = minted_ms % half * 4194304 + queue_number * 4096 + sequence
  local value, codes = rest % half, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
  local high = (minted_ms - minted_ms % half) / half * 4194304 + (rest - value) / half
  last_digit = value % 62
  for place = 10, 1, -1 do
    value = place == 6 and high or (value - value % 62) / 62
    codes[place] = byte(BASE62, value % 62 + 1)
  end
  id_prefix = string.char(74, 79, 66, unpack(codes))  -- JOB
end

function mint()
  sequence, last_digit = sequence + 1, last_digit + 1
  if clock_ms > minted_ms or sequence > 4095 then
    minted_ms, sequence = math.max(clock_ms, minted_ms + 1), 0
    encode_id()
  elseif last_digit == 62 then
    encode_id()
  end
  local id = id_prefix .. string.sub(BASE62, last_digit + 1, last_digit + 1)
  if minted_ms <= given_ms and stored_row(id) then return mint() end
  return id
end

function save_minted()
  local packed = struct.pack(MINTED, id_prefix, last_digit, minted_ms, sequence, given_ms)
  call('HSET', K.meta, 'minted', packed)
end
