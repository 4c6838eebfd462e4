#!lua flags=no-writes
-- Read an index from a position on. Fields: a state's letter, 'grouped' or 'tags'; a score and a
--   member; whether to descend; a limit; the only keep to give, or 0; keeps to leave out.
-- Reply: scores, members, rows or false; the last position read, or false at the end; the time.
-- Uses: request, rows, store, tuning

-- How many entries come before a position or, with `inclusive`, are not after it.
local function rank_at(key, score, id, inclusive)
  local low = call('ZCOUNT', key, '-inf', '(' .. digits(score))
  local high = low + call('ZCOUNT', key, digits(score), digits(score))
  while low < high do
    local middle = math.floor((low + high) / 2)
    local found = call('ZRANGE', key, digits(middle), digits(middle))[1]
    local n = 1  -- Lua's `<` follows the server's locale, and an index is in byte order.
    while n <= 14 and string.byte(found, n) == string.byte(id, n) do n = n + 1 end
    local left, right = string.byte(found, n) or -1, string.byte(id, n) or -1
    if left < right or inclusive and left == right then low = middle + 1 else high = middle end
  end
  return low
end

local function by_score(key, score, id, descending, limit)
  local first, scores, members = rank_at(key, score, id, descending), {}, {}
  if descending then first = call('ZCARD', key) - first end
  local command = {'ZRANGE', key, digits(first), digits(first + limit - 1), 'WITHSCORES'}
  command[6] = descending and 'REV' or nil
  local flat = call(unpack(command))
  for n = 1, #flat / 2 do members[n], scores[n] = flat[n * 2 - 1], tonumber(flat[n * 2]) end
  return scores, members
end

local function by_member(key, score, member, descending, limit)
  local from = score < 0 and '-' or score > 0 and '+' or '[' .. member
  local command = {'ZRANGE', key, from, descending and '-' or '+', 'BYLEX', 'LIMIT', 0, limit}
  command[9] = descending and 'REV' or nil
  return {}, call(unpack(command))
end

return reading(function(index, from, descending, limit, only, without)
  limit = math.min(limit, SCAN_BATCH)
  local key = INDEX[index] or index == 'tags' and K.tags or K.grouped
  local read_from = INDEX[index] and by_score or by_member
  local scores, members = read_from(key, from[1], from[2], descending, limit)
  local ids, left_out, reply = {}, {}, {{}, {}, {}, false, now}
  for n = 1, #members do ids[n] = string.sub(members[n], -14) end
  for _, keep in ipairs(without) do left_out[keep] = true end
  local count = 0
  for n, row in ipairs(ids[1] and call('HMGET', K.rows, unpack(ids)) or {}) do
    local keep = row and (only > 0 or without[1])
      and scores[n] - select(3, struct.unpack(LEASE_HEAD, row))
    if not keep or (only == 0 or keep == only) and not left_out[keep] then
      count = count + 1
      reply[1][count], reply[2][count], reply[3][count] = scores[n] or 0, members[n], row
    end
  end
  if members[limit] then reply[4] = {scores[limit] or 0, members[limit]} end
  return reply
end)
