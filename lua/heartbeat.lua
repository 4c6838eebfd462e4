#!lua flags=allow-oom
-- List a worker, take in what its app declares, and sample the totals.
-- Fields: worker, ttl, info, version, schedules, the limits of the queue and of each group, the
-- app's id and identity, the revision of the apps that the worker has read, its limit on dead
-- jobs, its outcome handlers, and its tasks' timings.
-- Reply: the queues that this one has links to, and the revision; or false if it is not listed.
-- Uses: history, indexes, limits, lost_workers, request, store, tags, task_counts, tuning, workers

local function heartbeat(worker, ttl, info, version, schedules, limits, app, identity, revision,
                         dead, handlers, timings)
  if ttl == 0 then
    add_timings(timings)
    defer('HDEL', K.workers, worker)
    set_timer('k' .. worker, nil)
    forget_loss(worker)
    wake = true
    return false
  end
  local is_first = call('HEXISTS', K.workers, worker) == 0 or not load_app(app)
  if is_first and revision and revision ~= app_index.revision then return false end
  if is_first then forget_loss(worker) end
  check_indexes(is_first)
  defer('HSET', K.workers, worker, cmsgpack.pack(now + ttl, listed_version(app, version), info))
  set_timer('k' .. worker, now + ttl)
  if version ~= '' then
    declare(app, identity, version, schedules, limits, dead, handlers, is_first)
    call('HSET', K.meta, app_field('seen', app), digits(now))
  end
  call('ZADD', K.names, digits(now), worker)
  call('ZREMRANGEBYRANK', K.names, '0', digits(-MAX_NAMES - 1))
  add_timings(timings)
  if Q.sampled ~= period then take_sample() end
  if Q.tidied ~= period or is_first or Q.tags_orphaned then  -- Not at each beat of each worker.
    Q.tidied = period
    check_bounds()
    for _ = 1, 4 do
      Q.tags_orphaned = check_tags() and true or nil
      if not Q.tags_orphaned then break end
    end
  end
  return {call('HKEYS', K.peers), app_index.revision}
end

return unregistered() or writing(heartbeat)
