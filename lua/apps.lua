#!lua flags=no-writes
-- Read the apps whose workers have served the queue.
-- Reply: the time, the revision, and a list of record, whether it is live, its last heartbeat.
-- Uses: request, store, workers

return reading(function()
  local live, found = live_apps(), {}
  for n, app in ipairs(all_apps()) do found[n] = {app, live[app.id] or false, last_seen(app)} end
  return {now, app_index.revision, found}
end)
