#!lua flags=allow-oom
-- Change limits. Fields: scope, changes, group, hold.
-- Uses: clock, indexes, limits, request

return unregistered() or writing(function(scope, changes, group, hold)
  if hold > 0 then note_time() end
  change_limits(scope, changes, group, hold)
  if scope == 'group' then
    drop_ended_holds()
    index_group(group, limiter_of(group).r, Q.stepped)
  end
end)
