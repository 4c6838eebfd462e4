-- Caps on pending jobs. A refusal is a list: the group or false, the cap, the count, the amount.
-- Uses: limits, request, store

-- How many more jobs are sure to fit the queue, so that a batch need not count for each.
places_left = 0

function has_caps()  -- Inline
  return queue_cap or Q.max_pending or Q.weighted
end

function lack_of_room(group, amount)
  local cap, pending = queue_cap, nil
  if group then
    local r = (Q.max_pending or Q.weighted) and limiter_of(group).r
    cap, pending = r and (r.max_pending or Q.max_pending), r and r.pending or 0
  elseif cap then
    pending = read('ZCARD', K.pending) + read('ZCARD', K.grouped)
    places_left = cap - pending
  end
  if cap and pending + (amount <= cap and amount or 1) > cap then
    return {group or false, cap, pending, amount}
  end
end

function refusal_of_job(group)
  local full = queue_cap and places_left < 1 and lack_of_room(nil, 1)
    or group and lack_of_room(group, 1)
  places_left = places_left - 1
  return full
end

function refusal_of_flow(needs)
  for _, need in ipairs(needs) do
    local full = lack_of_room(need[1], need[2])
    if full then return full end
  end
end
