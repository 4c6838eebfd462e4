#!lua flags=allow-oom
-- Renew leases. Fields: a list of id and token; the lease. Reply: a verdict for each.
-- Uses: lifecycle, request, rows, store

return writing(function(leases, lease)
  local ids, verdicts, deadline = {}, {}, digits(now + lease)
  for n, held in ipairs(leases) do ids[n] = held[1] end
  prefetch(ids)
  for n, id in ipairs(ids) do
    local job = load_job(id)
    verdicts[n] = fence(job, leases[n][2])
    if verdicts[n] == 'ok' then
      defer('ZADD', K.active, deadline, id)
      if job.x.cancelling then verdicts[n] = 'cancelling' end
    end
  end
  return verdicts
end)
