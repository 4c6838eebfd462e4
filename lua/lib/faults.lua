-- A job's last failures, and the texts that they share. echomq/model/faults.py has the rules.
--
-- A shared text is a field of the data hash. `sharers` has its key and an id for each job that uses
-- it, and that job's `text_keys` maps the key to the number of its last fault that does.
-- Uses: history, request, rows, store, streams, task_counts, tuning

REPEATED = '(as the next)'
KEY_SIZE = 16
CHECK_EVERY = 10e6

function fault_field(id, number)
  return id .. 'f' .. digits(number % MAX_FAULTS)
end

function shared_field(key)  -- Inline
  return '#' .. key
end

-- For each key that this command has dealt with: true if its text is known to be stored, and false
-- if a job has given it up since. So a batch of jobs that failed alike looks at their text once.
known_texts = false

function drop_if_unused(key)
  if not read('ZRANGEBYLEX', K.sharers, '[' .. key, '(' .. key .. '~', 'LIMIT', '0', '1')[1] then
    call('HDEL', K.data, shared_field(key))
  end
end

function drop_unused_texts()
  for key, is_used in pairs(known_texts) do
    if not is_used then drop_if_unused(key) end
  end
end

function use_text(job, key, text)
  local x, weight = job.x, 0
  x.text_keys, known_texts = x.text_keys or {}, known_texts or {}
  if not x.text_keys[key] then
    weight = TEXT_WEIGHT
    if not known_texts[key] then
      if known_texts[key] == false then drop_if_unused(key) end  -- Then this job bears its weight.
      weight = weight + call('HSETNX', K.data, shared_field(key), text) * #text
      known_texts[key], Q.checked = true, Q.checked or now
    end
    defer('ZADD', K.sharers, '0', key .. job.id)
  end
  x.text_keys[key] = x.faults or 0
  return weight
end

function unshare(key, id)
  defer('ZREM', K.sharers, key .. id)
  known_texts, before_saving = known_texts or {}, drop_unused_texts
  known_texts[key] = false
end

function delete_faults(id, x)  -- Lazy
  for n = 0, math.min(x.faults, MAX_FAULTS) - 1 do defer('HDEL', K.data, fault_field(id, n)) end
  if x.text_keys then
    for key in pairs(x.text_keys) do unshare(key, id) end
  end
end

function release_shared(job, upto)  -- Lazy
  local used = job.x.text_keys
  for key, last in pairs(used) do
    if last <= upto then
      used[key] = nil
      unshare(key, job.id)
    end
  end
  job.x.text_keys = next(used) and used or nil
end

-- Gives the bytes that this saves.
function shorten_repeats(field, error, traceback)
  local fault, saved = cmsgpack.unpack(read('HGET', K.data, field) or cmsgpack.pack({})), 0
  for n, text in ipairs({error, traceback}) do
    if fault[n + 2] == text and #text > REPEAT_OVER then
      fault[n + 2], saved = REPEATED, saved + #text - #REPEATED
    end
  end
  if saved > 0 then defer('HSET', K.data, field, cmsgpack.pack(fault)) end
  return saved
end

-- `traceback` is a text or, if the client has split it, what is left and then each key and text.
function log_fault(job, error, traceback)  -- Lazy
  local x, count, weight = job.x, job.x.faults or 0, FAULT_WEIGHT + #error
  if type(traceback) == 'table' then
    for n = 2, #traceback, 2 do
      weight = weight + use_text(job, traceback[n], body(traceback[n + 1]))
    end
    traceback = traceback[1]
  end
  if count == 0 then
    weight = weight + #error
  elseif math.max(#error, #traceback) > REPEAT_OVER then
    weight = weight - shorten_repeats(fault_field(job.id, count - 1), error, traceback)
  end
  local fault = cmsgpack.pack({now, job.attempts, error, traceback})
  defer('HSET', K.data, fault_field(job.id, count), fault)
  if count < MAX_FAULTS then
    x.weight = plus(x.weight, weight + #traceback)
  elseif x.text_keys then
    release_shared(job, count - MAX_FAULTS)
  end
  add_total('failed', 1)
  count_task(job, FAILURES)
  x.last_error, x.faults = error, count + 1
end

-- A clock that has stepped back must not put the check off.
function is_check_due(checked)  -- Inline
  return checked and math.abs(now - checked) >= CHECK_EVERY
end

-- Release 0.1.0 deletes a job and leaves its entries in `sharers`, as deleting a row by hand does.
-- This drops those of one batch. If it finds any, it says so, and the next batch is due at once.
function check_sharers()  -- Lazy
  local from = Q.checked_to and '(' .. Q.checked_to or '-'
  local entries = read('ZRANGEBYLEX', K.sharers, from, '+', 'LIMIT', '0', digits(BATCH))
  local ids, found = {}, false
  for n, entry in ipairs(entries) do ids[n] = string.sub(entry, KEY_SIZE + 1) end
  load_rows(ids)
  for n, id in ipairs(ids) do
    local job, key = load_job(id), string.sub(entries[n], 1, KEY_SIZE)
    if key == PAGES_KEY then
      local is_orphan = not (job and pages_of(job.x) > 0)
      if is_orphan and pages_deleted < RECORDS_AT_ONCE then
        delete_orphaned_pages(id)
        defer('ZREM', K.sharers, entries[n])
      end
      found = found or is_orphan
    elseif not (job and job.x.text_keys and job.x.text_keys[key]) then
      unshare(key, id)
      found = true
    end
  end
  -- A batch that is empty only because it began at the end shows nothing.
  local again = found or (from ~= '-' and not ids[1])
  Q.checked, Q.checked_to = again and 0 or ids[1] and now or nil, entries[BATCH]
  return found
end
