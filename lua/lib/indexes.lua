-- The indexes of groups that are stopped, and of those with limits of their own.
--
-- Release 0.1.0 changes groups and deletes schedules without their indexes, so heartbeats go
-- through them all now and then. `Q.indexing` has the cursors of that check, and when it last ran.
-- Uses: limits, request, schedule_logs, store, tuning

CHECK_INDEXES_EVERY = 60e6

-- A stored hold is ahead of the clock by the sum of its steps.
function stored_now()
  return now + (Q.stepped or 0)
end

function stopped_until(r)
  return r.paused and FOREVER or (r.held or 0) > stored_now() and r.held
end

function is_limited(r)
  return r.concurrency or r.rate or r.weight or r.max_pending or r.ordered ~= nil
end

function set_member(key, member, score)
  if score then defer('ZADD', key, digits(score), member) else defer('ZREM', key, member) end
end

function stored_group(group)
  return (unpack_limiter(group, call('HGET', K.groups, group)))
end

-- `behind` is for a limiter state whose times have been moved back to the clock.
function index_group(group, r, behind)
  local ends = r.paused and FOREVER or r.held and r.held + (behind or 0)
  set_member(K.stopped, group, ends and -ends)
  set_member(K.limited, group, is_limited(r) and 0)
end

function check_group(group)
  index_group(group, stored_group(group))
end

-- A few for each change to a group, which adds one at most.
function drop_ended_holds()
  local ended = scored_from(K.stopped, -stored_now(), 8)
  for n = 1, #ended, 2 do check_group(ended[n]) end
end

-- Calls `visit` with each name and value of one step, and gives the next cursor or nil.
function scan_step(command, key, cursor, count, visit, ...)
  local reply = read(command, key, cursor or '0', 'COUNT', digits(count), ...)
  local flat = reply[2]
  for n = 1, #flat, 2 do visit(flat[n], flat[n + 1]) end
  return reply[1] ~= '0' and reply[1] or nil
end

function check_indexes(is_first)
  local at = Q.indexing or {time = 0}
  local elapsed = math.abs(now - at.time)
  local is_due = is_first or at.groups or (Q.turn > 0 and elapsed >= CHECK_INDEXES_EVERY)
  if not is_due or elapsed < SECOND then return end
  at.stopped = scan_step('ZSCAN', K.stopped, at.stopped, BATCH, check_group)
  at.limited = scan_step('ZSCAN', K.limited, at.limited, BATCH, check_group)
  at.failing = scan_step('ZSCAN', K.failing, at.failing, BATCH, function(name)
    if read('HEXISTS', K.schedules, name) == 0 then drop_log(name) end
  end)
  at.groups = scan_step('HSCAN', K.groups, at.groups, NAMES_AT_ONCE, function(group, packed)
    local r = unpack_limiter(group, packed)
    if r.paused or r.held or is_limited(r) then index_group(group, r) end
  end)
  at.time, at.done, Q.indexing = now, at.done or not at.groups, at
end
