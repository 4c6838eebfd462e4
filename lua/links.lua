#!lua flags=no-writes
-- Read pages of links. Fields: a list of id, side, number. Reply: each page, or false.
-- Uses: links, request, store

return reading(function(pages)
  local names = {}
  for n, page in ipairs(pages) do names[n] = page_name(unpack(page)) end
  return #names > 0 and call('HMGET', K.data, unpack(names)) or names
end)
