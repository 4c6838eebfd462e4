#!lua flags=no-writes
-- Read the jobs in one state. Fields: its letter, offset, limit, payloads, results.
-- Reply: a page of jobs.
-- Uses: queries, request, tuning

return reading(function(state, offset, limit, payloads, results)
  local ids = ids_in(state, offset + lapsed_in(state), math.min(limit, BATCH))
  return page_of_jobs(ids, payloads, results)
end)
