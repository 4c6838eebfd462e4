#!lua flags=allow-oom
-- Save and delete schedules. Fields: a list of name, digest, spec; names to delete.
-- Reply: how many were deleted.
-- Uses: request, schedules

return unregistered() or writing(function(put, drop)
  put_schedules(put, false)
  return drop_schedules(drop)
end)
