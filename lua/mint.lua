#!lua flags=allow-oom
-- Set ids aside. Fields: how many. Reply: the joined ids.
-- Uses: admission, request

return unregistered() or writing(function(amount)
  local ids = {}
  for n = 1, amount do ids[n] = mint() end
  save_minted()
  return table.concat(ids, ' ')
end)
