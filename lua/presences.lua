#!lua flags=no-writes
-- Read the last heartbeats. Reply: the time, each listed worker's id and packed presence, and a
-- list of id, until, version and info for the lost ones.
-- Uses: lost_workers, request, store

return reading(function()
  local lost = {}
  for _, presence in pairs(lost_workers()) do
    if is_lost(presence[2]) then lost[#lost + 1] = presence end
  end
  return {now, call('HGETALL', K.workers), lost}
end)
