-- The clock, the stored names, and batched access to keys.
-- Files in lib/ are not run as they stand: docs/development.md says how scripts are linked.
-- Uses: tuning

SECOND = 1000000
FOREVER = 9e15
EPOCH_MS = 1704067200000  -- Of ids.
FORMAT = '2'
FIRST_FORMAT = '1'  -- A queue has this until a job of it needs a named limiter.

-- Keys and fields that are stored under another name.
FAN_OUTS = K.walks
GROUP_ORDER = K.lines
LAST_MESSAGE = 'posted'
UPLOADED = 'stowed'
VERSION = 'edition'
VERSIONS = 'editions'

call = redis.call

last_number, last_digits = 0, '0'

-- Lua's own conversion keeps only 14 digits. A batch asks for the same number again and again.
function digits(number)
  if number ~= last_number then last_number, last_digits = number, string.format('%d', number) end
  return last_digits
end

function read_clock()
  if ARGV[3] ~= '' then return tonumber(ARGV[3]) end
  local time = call('TIME')
  return time[1] * SECOND + time[2]
end

now = read_clock()

-- Writes wait here, in order for each key, so that a run of like writes is one call.
deferred = {}
absent = {}  -- Keys that are known not to exist.

function flush(key)
  local write = deferred[key]
  if write then
    deferred[key] = nil
    call(unpack(write))
  end
end

function defer(command, key, first, second)
  local write = deferred[key]
  -- `unpack` fails at 8,000 values.
  if not write or write[1] ~= command or write.size > 4000 then
    flush(key)
    write = {command, key, size = 2}
    deferred[key], absent[key], firsts[key] = write, nil, nil
  end
  local size = write.size + 1
  write[size] = first
  if second then
    size = size + 1
    write[size] = second
  end
  write.size = size
end

function flush_all()
  for key in pairs(deferred) do flush(key) end
end

function read(command, key, ...)
  flush(key)
  return call(command, key, ...)
end

function due_in(key, time)
  return read('ZRANGEBYSCORE', key, '-inf', digits(time), 'LIMIT', '0', digits(BATCH))
end

function scored_from(key, score, count)
  return read('ZRANGEBYSCORE', key, digits(score), '+inf', 'WITHSCORES', 'LIMIT', '0', count)
end

-- One call shows that a queue uses none of these keys, and spares a look at each.
function probe(...)
  if next(deferred) == nil and call('EXISTS', ...) == 0 then
    for _, key in ipairs({...}) do absent[key] = true end
  end
end

function first_score(key)
  return not absent[key] and tonumber(read('ZRANGE', key, '0', '0', 'WITHSCORES')[2]) or FOREVER
end

firsts = {}

-- For keys that only `defer` writes to.
function earliest(key)
  firsts[key] = firsts[key] or first_score(key)
  return firsts[key]
end

function set_timer(timer, time)
  if time then defer('ZADD', K.timers, digits(time), timer) else defer('ZREM', K.timers, timer) end
end

-- Counts are left out of stored records while they are zero.
function plus(count, change)
  count = (count or 0) + change
  return count > 0 and count or nil
end

function nonzero(number)
  return number ~= 0 and number or nil
end

function split_ids(joined)
  local ids = {}
  for n = 1, (#joined + 1) / 15 do ids[n] = string.sub(joined, n * 15 - 14, n * 15 - 1) end
  return ids
end
