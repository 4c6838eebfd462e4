#!lua flags=no-writes
-- Read jobs. Fields: ids, whether to give payloads, whether to give results. Reply: a page of jobs.
-- Uses: queries, request

return reading(page_of_jobs)
