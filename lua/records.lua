#!lua flags=no-writes
-- Read a job's records. Fields: id, offset. Reply: their names, with the values attached.
-- Uses: lifecycle, request, rows, store, tuning

return reading(function(id, offset)
  local job, names, size = load_job(id), {}, 0
  for n, name in ipairs(job and record_names(job.id, job.x, offset, BATCH) or {}) do
    if size >= BYTES then break end
    local value = call('HGET', K.data, id .. 'v' .. name)
    attach(name, value)
    names[n], size = name, size + #value
  end
  return names
end)
