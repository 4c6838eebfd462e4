#!lua flags=allow-oom
-- Read jobs' results, and have the unfinished ones published when they change.
-- Fields: ids. Reply: a page of jobs.
-- Uses: queries, request, rows, store

return reading(function(ids)
  local page = page_of_jobs(ids, false, true)
  for n, row in ipairs(page[2]) do
    if row and not is_finished(state_in(row)) then defer('SADD', K.watched, ids[n]) end
  end
  flush_all()
  return page
end)
