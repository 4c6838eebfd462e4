-- Rows: their format, and a cache that writes each changed one once.
--
-- A row is a head, the extras, the result and the payload. The head holds the state's letter,
-- attempts, at, keep, and the lengths of the extras and the result. The extras are a msgpack map
-- of the fields that are not at their defaults; a plain job has none, and is never decoded.
-- A body longer than INLINE is in the data hash instead, so that rows stay small.
-- Uses: request, store

HEAD = '>c1I4I8I4HH'
HEAD_SIZE = 21
LEASE_HEAD = '>c1I4I8'  -- The start of HEAD, which is all that a new lease changes.
LEASE_HEAD_SIZE = 13
INLINE = 512
LONG = 16384
STREAM_KEEP = 60

SCHEDULED = 's'
BLOCKED = 'b'
PENDING = 'p'
ACTIVE = 'a'
COMPLETED = 'c'
DEAD = 'd'
CANCELLED = 'x'

INDEX = {
  s = K.scheduled, b = K.blocked, p = K.pending, a = K.active,
  c = K.completed, d = K.dead, x = K.cancelled,
}

function state_in(row)  -- Inline
  return string.sub(row, 1, 1)
end

function is_kept(state)
  return state == COMPLETED or state == CANCELLED
end

-- For how long its outcome is stored.
function lifetime(job)  -- Inline
  return (job.x.stream and job.keep < STREAM_KEEP and STREAM_KEEP or job.keep) * SECOND
end

function is_finished(state)
  return state == DEAD or is_kept(state)
end

rows = {}  -- By id; false if absent.
decoded = {}
unsaved = {}
last_loaded = false

function stored_row(id)
  local row = rows[id]
  if row == nil then
    row = call('HGET', K.rows, id)
    rows[id] = row
  end
  return row
end

function load_rows(ids)
  if #ids == 0 or ids == last_loaded then return end
  last_loaded = ids
  local found = call('HMGET', K.rows, unpack(ids))
  for n = 1, #ids do
    local id = ids[n]
    if rows[id] == nil then rows[id] = found[n] end
  end
end

function load_job(id)
  local job = decoded[id]
  if job then return job end
  local row = stored_row(id)
  if not row then return nil end
  local state, attempts, at, keep, extras_size, inline_size = struct.unpack(HEAD, row)
  local result_at = HEAD_SIZE + extras_size
  job = {
    id = id, state = state, attempts = attempts, at = at, keep = keep,
    x = extras_size > 0 and cmsgpack.unpack(string.sub(row, HEAD_SIZE + 1, result_at)) or {},
    result = inline_size > 0 and string.sub(row, result_at + 1, result_at + inline_size) or '',
    payload = string.sub(row, result_at + inline_size + 1),
  }
  decoded[id] = job
  return job
end

extras_cache = {}

-- Many rows have the same extras and share the table, so it is for reading only.
function peek_extras(row, size)
  local packed = string.sub(row, HEAD_SIZE + 1, HEAD_SIZE + size)
  local x = extras_cache[packed] or cmsgpack.unpack(packed)
  extras_cache[packed] = x
  return x, packed
end

function save(job)
  if decoded[job.id] ~= job then decoded[job.id], rows[job.id] = job, '' end
  if not job.changed then
    job.changed = true
    unsaved[#unsaved + 1] = job.id
  end
end

function pack_row(job)
  local extras = next(job.x) and cmsgpack.pack(job.x) or ''
  return struct.pack(HEAD, job.state, job.attempts, job.at, job.keep, #extras, #job.result)
    .. extras .. job.result .. job.payload
end

function current_row(id)
  local job = decoded[id]
  if job and job.changed then rows[id], job.changed = pack_row(job), false end
  return rows[id]
end

function save_rows()
  for n = 1, #unsaved do
    local id = unsaved[n]
    local row = decoded[id] and current_row(id) or rows[id]
    if row then defer('HSET', K.rows, id, row) end
  end
  for n = 1, #unsaved do
    if not rows[unsaved[n]] then defer('HDEL', K.rows, unsaved[n]) end
  end
end

function payload_field(id, x)
  return x[UPLOADED] or id .. 'p'
end

-- One that an unsent notice has yet to copy is deleted with that notice.
function drop_payload(id, x)
  local field = payload_field(id, x)
  if not (x.lent and read('HEXISTS', K.data, field .. '!') == 1) then
    defer('HDEL', K.data, field)
  end
end

-- `payload` is the bytes or, if the client uploaded them to the data hash, their field and size.
function set_payload(job, payload)
  local x = job.x
  if x.payload_size then drop_payload(job.id, x) end
  job.payload, x.payload_size, x[UPLOADED] = '', nil, nil
  if type(payload) == 'table' then
    x.payload_size, x[UPLOADED] = payload.size, payload.field
  elseif #payload > INLINE then
    defer('HSET', K.data, job.id .. 'p', payload)
    x.payload_size = #payload
  else
    job.payload = payload
  end
end

function set_result(job, result)
  if #result > INLINE then
    defer('HSET', K.data, job.id .. 'r', result)
    job.x.result_size = #result
  else
    job.result = result
  end
end

function payload_size(job)
  return job.x.payload_size or #job.payload
end

function result_size(job)
  return job.x.result_size or #job.result
end

-- `bodies` is flat: a field, its size, a field, its size. Lua hashes every string that it is given,
-- so a long body is attached as empty, and the client reads it with a plain command.
function attach_bodies(bodies)  -- Lazy
  local names = {}
  for n = 1, #bodies, 2 do
    if bodies[n + 1] > LONG then attach(bodies[n], '') else names[#names + 1] = bodies[n] end
  end
  if #names == 0 then return end
  for n, value in ipairs(read('HMGET', K.data, unpack(names))) do attach(names[n], value) end
end

function list_body(bodies, field, size)
  bodies[#bodies + 1], bodies[#bodies + 2] = field, size
end

function list_payload(bodies, id, x)
  if x.payload_size then list_body(bodies, payload_field(id, x), x.payload_size) end
end

-- Jobs that ended or made progress. Only those that someone watches are published.
changed = {}

function publish_changes()
  if call('EXISTS', K.watched) == 0 then return end
  local ids, found = {}, {}
  for first = 1, #changed, 4000 do
    local last = math.min(first + 3999, #changed)
    for n, watched in ipairs(call('SMISMEMBER', K.watched, unpack(changed, first, last))) do
      if watched == 1 then
        local id = changed[first + n - 1]
        local row = stored_row(id)
        ids[#ids + 1], found[#ids + 1] = id, row
        if not row or is_finished(state_in(row)) then defer('SREM', K.watched, id) end
      end
    end
  end
  if #ids > 0 then
    -- A missing channel grant must not stop the script halfway. Waiters then poll.
    redis.pcall('PUBLISH', request[1], cmsgpack.pack({queue_name, table.concat(ids, ' '), found}))
  end
end
