#!lua
-- Add blocked members of a flow. Reply: a verdict.
-- Fields: the gate's queue; a deadline; a list of id, options, payload, pages of parents, pages
--   of dependants, tolerant. One with no payload only adds links.
-- Uses: admission, lifecycle, links, request, rows, store

return unregistered() or writing(function(home, deadline, members)
  if now > deadline then return 'gone' end
  add_peer(home)
  for _, member in ipairs(members) do
    local id, options, payload, parents, dependants, tolerant = unpack(member, 1, 6)
    local job = payload and create(id, options, body(payload)) or load_job(id)
    if not job then return 'gone' end
    if payload then
      job.x.waiting, job.x.tolerant, job.x.staged, job.x.hears = 1, tolerant or nil, true, '-'
      if options.delay or options.at then job.x.due = due_of(options) end
      enter(job, BLOCKED, now)
    end
    link(job, parents, dependants)
  end
  wake = false
  return 'ok'
end)
