#!lua flags=allow-oom
-- Forget delivered letters, pass on more news, and give the next letters for one queue.
-- Fields: a map of queue to the last number that it took; queues to pass over.
-- Reply: members of the outbox, and whether walks are left.
-- Uses: lanes, links, request, store, upkeep

local delivered, skip = fields()

local function first_from(from)
  return read('ZRANGEBYLEX', K.outbox, from, '+', 'LIMIT', '0', '1')[1]
end

local function mailbag()
  local skipped, letters, told = {}, {}, 0
  for _, queue in ipairs(skip) do skipped[queue] = true end
  local first = first_from('-')
  local queue = first and string.match(first, '^%S+')
  while skipped[queue or false] do
    first = first_from('[' .. queue .. '!')
    queue = first and string.match(first, '^%S+')
  end
  for n, letter in ipairs(queue and members_from(K.outbox, queue .. ' ', digits(BATCH)) or {}) do
    if told >= BATCH then break end
    letters[n] = letter
    told = told + (#cmsgpack.unpack(string.sub(letter, #queue + 18))[2] + 1) / 15
  end
  return answer({letters, call('EXISTS', K.walks) == 1})
end

return once(function()
  for queue, number in pairs(delivered) do
    local after = string.format('(%s %016d', queue, number + 1)
    call('ZREMRANGEBYLEX', K.outbox, '[' .. queue .. ' ', after)
  end
  fire_timers()
  walk()
  commit()
  return mailbag(), ''
end, mailbag)
