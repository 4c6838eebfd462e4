#!lua
-- List more members of a flow behind its gate. Fields: id, pages, timeout. Reply: the time.
-- Uses: links, request, store

return unregistered() or writing(function(gate, members, timeout)
  local pages = add_pages(gate, MEMBERS, gate_pages(gate) or 0, members)
  defer('HSET', K.data, gate .. 'G', digits(pages or 0))
  set_timer('f' .. gate, now + timeout)
  return now
end)
