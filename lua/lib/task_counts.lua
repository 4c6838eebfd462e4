-- Which task a job runs, and each task's counts. echomq/model/task_counts.py has the rules.
-- Uses: request, rows, store, tuning

TASK_FIELD = 'task '
COMPLETIONS = 1
CANCELLATIONS = 2
DEATHS = 3
FAILURES = 4

-- After those, a task's counts have the start of their open period, and that period's counts.
OPENED = 5
SHORTEST_PERIOD = 20e6

-- By their length: how many are kept.
function task_periods()
  return {[SHORTEST_PERIOD] = 16, [180e6] = 21, [900e6] = 25}
end

function name_in(payload)
  local first, kind, high, low = string.byte(payload, 1, 4)
  local name = string.match(payload, '^%s*%[%s*"([^"]+)"')
  if name then return #name <= 256 and name or nil end
  if not low or first < 145 or first > 148 then return nil end
  local width = kind == 217 and 1 or kind == 218 and 2 or 0
  local size = width == 1 and high or width == 2 and high * 256 + low or kind - 160
  if size <= 0 or size > (width > 0 and 256 or 31) then return nil end
  name = string.sub(payload, width + 3, width + 2 + size)
  return name ~= '' and name or nil
end

long_read = 0

-- Nil if this command has read enough long payloads.
function payload_of(job)
  local size = job.x.payload_size
  if not size then return job.payload end
  if not job.body and (size <= SHORT_PAYLOAD or long_read + size <= BYTES) then
    if size > SHORT_PAYLOAD then long_read = long_read + size end
    job.body = read('HGET', K.data, payload_field(job.id, job.x)) or ''
  end
  return job.body
end

function task_of(job)
  if job.task then return job.task end
  local payload = payload_of(job)
  return not payload and '' or name_in(payload)
end

task_counts = false  -- Those that this command has changed, by task.

function period_field(task, length, slot)
  return length / SECOND .. ' ' .. slot .. ' ' .. task
end

-- Add to a task's periods that hold `time`. A stored one is its start, counts, runs and waits.
function add_to_periods(task, time, counts, runs, waits)  -- Lazy
  for length, slots in pairs(task_periods()) do
    local began = time - time % length
    local field = period_field(task, length, began / length % slots)
    local packed = call('HGET', K.tasks, field)
    local stored = packed and cmsgpack.unpack(packed)
    if not stored or stored[1] ~= began then stored = {began, {0, 0, 0, 0}, {}, {}} end
    for n, added in ipairs({counts, runs, waits}) do
      local sums = stored[n + 1]
      for key, amount in pairs(added) do sums[key] = (sums[key] or 0) + amount end
    end
    call('HSET', K.tasks, field, cmsgpack.pack(stored))
  end
end

function open_period(task, counts, began)  -- Lazy
  local opened = counts[OPENED]
  if opened then add_to_periods(task, opened, {unpack(counts, OPENED + 1)}, {}, {}) end
  counts[OPENED] = began
  for kind = COMPLETIONS, FAILURES do counts[OPENED + kind] = 0 end
end

-- Gives the name that it is counted under.
function add_count(task, kind, amount)
  task_counts = task_counts or {}
  local counts = task_counts[task]
  if not counts then
    local packed = call('HGET', K.meta, TASK_FIELD .. task)
    if not packed then
      if task ~= '' and (Q.tasks or 0) >= MAX_COUNTED_TASKS then
        return add_count('', kind, amount)
      end
      Q.tasks = (Q.tasks or 0) + 1
    end
    counts = packed and cmsgpack.unpack(packed) or {0, 0, 0, 0}
    task_counts[task] = counts
    local began = now - now % SHORTEST_PERIOD
    if counts[OPENED] ~= began then open_period(task, counts, began) end
  end
  counts[kind], counts[OPENED + kind] = counts[kind] + amount, counts[OPENED + kind] + amount
  return task
end

function add_timings(timings)
  for _, timing in ipairs(timings) do
    add_to_periods(add_count(timing[1], COMPLETIONS, 0), now, {}, timing[2], timing[3])
  end
end

function count_task(job, kind)
  local task = job.task
  if kind ~= COMPLETIONS then task = task_of(job) end
  if task then add_count(task, kind, 1) end
end

function save_counts()
  for task, counts in pairs(task_counts) do
    defer('HSET', K.meta, TASK_FIELD .. task, cmsgpack.pack(counts))
  end
end

-- `tasks` has a name for each completion and nack, or one for them all.
function task_at(tasks, position)
  local task = tasks[position] or tasks[1]
  return task ~= '' and task or nil
end

function count_plain(tasks, total, others)
  if not tasks[2] then
    if tasks[1] ~= '' then add_count(tasks[1], COMPLETIONS, total - #others) end
    return
  end
  local other = 1
  for n = 1, total do
    if others[other] == n then
      other = other + 1
    elseif tasks[n] ~= '' then
      add_count(tasks[n], COMPLETIONS, 1)
    end
  end
end
