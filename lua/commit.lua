#!lua flags=allow-oom
-- Decide a flow. Reply: a list of one verdict or a cap's refusal, and whether messages wait.
-- Fields: the gate; whether to abort; nil, or the id, token, new pages of parents, record name and
--   record value of a running job that adopts the flow; the room that the flow needs.
-- Uses: backpressure, lifecycle, links, request

local function adopt(gate, id, token, parents, name, value)
  local verdict, job = fence(id, token)
  if verdict ~= 'ok' then return 'stale' end
  if job.x.cancelling then return 'cancelling' end
  verdict = add_record(job, name, value)
  if verdict == 'ok' then
    local x = job.x
    x.first_child = x.first_child or (x.parents or 0) + 1
    if x.waiting then
      x.hears = x.hears .. ' ' .. gate
    else
      x.hears, x.broken, x.cause, x.gathers = gate, nil, nil, nil
    end
    count_children(x, gate, links_in(parents))
    link(job, parents, {})
  end
  return verdict
end

return writing(function(gate, abort, adoption, needs)
  local verdict = 'gone'
  if gate_pages(gate) then
    verdict = has_caps() and refusal_of_flow(needs)
      or adoption and adopt(gate, unpack(adoption)) or 'ok'
    close_gate(gate, verdict == 'ok' and not abort and 'open' or 'discard')
  end
  fan_out()
  return {{verdict}, has_messages()}
end)
