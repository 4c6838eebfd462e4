#!lua flags=allow-oom
-- Change limits. Fields: scope, changes, group, hold.
-- Uses: limits, request

return unregistered() or writing(change_limits)
