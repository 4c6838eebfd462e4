-- What time alone calls for.
-- Uses: lifecycle, limits, links, lost_workers, request, rows, store, tuning, wait_lists

function promote()  -- Lazy
  local due = due_in(K.scheduled, now)
  each_indexed(SCHEDULED, due, function(job)
    leave(job)
    enter(job, PENDING, job.at)
  end)
  return #due
end

function fire_timer(kind, name)
  local job = (kind == 'e' or kind == 'w') and load_job(name)
  if kind == 'e' and job and job.x.expires then
    leave(job)
    job.x.last_error = 'it expired before it started'
    finish(job, CANCELLED)
  elseif kind == 'w' and job and job.x.awaiting then
    leave(job)
    ready(job, now)
  elseif kind == 'g' then
    local limiter = limiter_of(name)
    limiter.listed_timer = nil
    touch(limiter)
  elseif kind == 'l' or kind == 'm' then
    reopen(name)
  elseif kind == 't' then
    defer('HDEL', K.uniques, name)
  elseif kind == 'f' then
    close_gate(name, 'discard')
  elseif kind == 'k' then
    lose_worker(name)
  end
end

-- A timer's first letter says what it is for, and the rest which one.
function fire_timers()  -- Lazy
  for _, timer in ipairs(due_in(K.timers, now)) do
    set_timer(timer, nil)
    fire_timer(string.sub(timer, 1, 1), string.sub(timer, 2))
  end
end

function trim_state(state, cap)  -- Lazy
  local due = due_in(INDEX[state], Q.kept > cap and FOREVER - 1 or now)
  local ids = deletable(due)
  local stopped = each_indexed(state, ids, function(job)
    if Q.kept <= cap and job.at + lifetime(job) > now then return true end
    leave(job)
    delete(job)
  end)
  return not stopped and (#due == BATCH or #ids < #due)
end

-- Says whether more may be left.
function trim(cap)
  local left = false
  for _, state in ipairs({CANCELLED, COMPLETED}) do
    if Q.kept > cap or first_score(INDEX[state]) <= now then
      left = trim_state(state, cap) or left
    end
  end
  return left
end

-- Whether the outcomes have grown by a step since that was last reported.
function has_grown()
  local budget, reported = request[2], Q.reported or 0
  local step = math.min(budget / BUDGET_STEPS, (nonzero(Q.share) or budget) / SHARE_STEPS)
  local is_due = not Q.cap and Q.kept > reported + step
  if is_due or Q.kept < reported then Q.reported = nonzero(Q.kept) end
  return is_due
end
