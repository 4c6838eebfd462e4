#!lua flags=no-writes
-- Read a job's last failures. Fields: id. Reply: each as msgpack, oldest first.
-- Uses: request, rows, store, tuning

return reading(function(id)
  local job, names = load_job(id), {}
  local count = job and job.x.faults or 0
  for n = math.max(count - MAX_FAULTS, 0), count - 1 do
    names[#names + 1] = id .. 'f' .. n % MAX_FAULTS
  end
  return count > 0 and call('HMGET', K.data, unpack(names)) or names
end)
