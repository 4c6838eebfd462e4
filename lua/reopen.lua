#!lua flags=allow-oom
-- Let the jobs that limiters refused be asked for again. Fields: blockers; the stamp.
-- Uses: request, wait_lists

return writing(reopen_all)
