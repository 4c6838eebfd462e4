-- What cancel, remove, replay and purge share.
-- Uses: lifecycle, links, rows

function remove_or_cancel(job)
  if not (job.x.staged and job.state == BLOCKED) then return remove(job) end
  job.keep = 0
  cancel(job)
end

-- Apply `change` to each job, fan out the events, and reply with the verdicts.
-- Given the letters of some states, or a token, it leaves alone a job that has another.
function change_each(ids, change, states, token)
  local verdicts = {}
  load_rows(ids)
  for n, id in ipairs(ids) do
    local job = load_job(id)
    if not job then
      verdicts[n] = 'gone'
    elseif (states and not string.find(states, job.state)) or (token and token ~= job.attempts) then
      verdicts[n] = 'stale'
    else
      verdicts[n] = change(job) or 'ok'
    end
  end
  fan_out()
  return {verdicts, has_messages()}
end
