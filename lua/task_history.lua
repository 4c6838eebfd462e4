#!lua flags=no-writes
-- Read some tasks' periods. Fields: their names, and the periods' length.
-- Reply: now, and for each task its packed counts, or false, and its packed periods.
-- Uses: request, store, task_counts

return reading(function(tasks, length)
  local found, slots = {}, task_periods()[length]
  for n, task in ipairs(tasks) do
    local names = {}
    for slot = 1, slots do names[slot] = period_field(task, length, slot - 1) end
    found[n] = {call('HGET', K.meta, TASK_FIELD .. task), call('HMGET', K.tasks, unpack(names))}
  end
  return {now, found}
end)
