-- A job's last attempts. `runs` is flat: a token, when it started, its worker's key, and so on.
-- To save bytes, each but the last has the time until the next, and `true` for the same worker.
-- `ends` has an array for each that did not complete: token, how, attempt, time taken, delay.
-- `how` is false for a failure, of which a dead job has many.
-- Uses: store, tuning

function has_run(runs, token)  -- Inline
  return runs[#runs - 2] == token
end

-- For a job that is active, or has just left that state. Says whether the run is new.
function note_run(job, worker)
  local runs = job.x.runs or {}
  if has_run(runs, job.attempts) then return false end
  if #runs >= MAX_RUNS * 3 then runs = {unpack(runs, 4)} end
  local last = #runs
  if last > 0 then
    runs[last - 1], runs[last] = job.at - runs[last - 1], runs[last] == worker or runs[last]
  end
  runs[last + 1], runs[last + 2], runs[last + 3] = job.attempts, job.at, worker
  job.x.runs = runs
  return true
end

-- For a job that has just left `active`, before its failure is counted.
function note_end(job, how, delay)
  local x = job.x
  local attempt = (x.failures or 0) + (x.lost or 0) + 1
  x.ends = x.ends or {}
  if #x.ends >= MAX_RUNS then table.remove(x.ends, 1) end
  local took = math.max(now - job.at, 0)
  x.ends[#x.ends + 1] = {job.attempts, how ~= 'failed' and how, attempt, took, delay}
  if how == 'snoozed' or how == 'interrupted' then x.restarts = plus(x.restarts, 1) end
end

-- Nothing for a claim that is given back.
function ending_of(kind, delay, text)
  if kind == 'retry' or kind == 'die' then return 'failed' end
  if kind == 'full' then return text ~= '' and 'queue-full' or 'full' end
  if kind ~= 'release' then
    return kind == 'defer' and 'deferred' or kind == 'await' and 'waited' or 'gathered'
  end
  local is_named = text == 'slept' or text == 'snoozed' or text == 'interrupted'
  return (is_named or text == 'deferred') and text or delay > 0 and 'snoozed'
end
