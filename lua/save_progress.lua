#!lua flags=allow-oom
-- Report progress. Fields: reports, each an id, token and value. Reply: a verdict for each.
-- Uses: lifecycle, request, rows

local function report(job, write)
  job.x.progress, changed[#changed + 1] = write[3], job.id
  save(job)
  return 'ok'
end

return amending(function(reports) return each_fenced(reports, report) end)
