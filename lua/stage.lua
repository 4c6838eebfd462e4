#!lua
-- Add blocked members of a flow. Reply: a verdict.
-- Fields: the gate's queue; a deadline; a list of id, options, payload, pages of parents, pages
--   of dependants, tolerant. One with no payload only adds links.
-- Uses: admission, links, request, rows, store

return unregistered() or writing(function(home, deadline, members)
  if now > deadline then return 'gone' end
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
