-- What cancel, remove, replay and purge share.
-- Uses: lifecycle, links, rows, store

-- A staged job's dependants may not exist yet, so it ends only once its flow is decided.
function cancel_staged(job)
  if not (job.x.staged and job.state == BLOCKED) then return false end
  job.x.cancelling = true
  enter(job, BLOCKED, job.at, FOREVER)
  return true
end

function remove_or_cancel(job)
  if cancel_staged(job) then job.keep = 0 else remove(job) end
end

-- Apply `change` to each job, fan out the events, and reply with the verdicts.
function change_each(ids, change)
  local verdicts = {}
  load_rows(ids)
  for n, id in ipairs(ids) do
    local job = load_job(id)
    verdicts[n] = job and (change(job) or 'ok') or 'gone'
  end
  fan_out()
  return {verdicts, has_messages()}
end
