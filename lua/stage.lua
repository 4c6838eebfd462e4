#!lua
-- Add blocked members of a flow. Reply: a verdict, or a cap's refusal.
-- Fields: the gate's queue; a deadline; a list of id, options, payload, pages of parents, pages
--   of dependants, tolerant. One with no payload only adds links. The room that the flow needs.
-- Uses: admission, backpressure, links, request, rows, store

return unregistered() or writing(function(home, deadline, members, needs)
  if now > deadline then return 'gone' end
  local full = has_caps() and refusal_of_flow(needs)
  if full then return full end
  add_peer(home)
  for _, member in ipairs(members) do
    local id, options, payload, parents, dependants, tolerant = unpack(member, 1, 6)
    local job = payload and stage(id, options, body(payload), tolerant) or load_job(id)
    if not job then return 'gone' end
    link(job, parents, dependants)
  end
  wake = false
  return 'ok'
end)
