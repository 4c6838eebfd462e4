#!lua flags=no-writes
-- Ask one cap for room. Fields: a group or nil, an amount. Reply: a refusal, or false.
-- Uses: backpressure, request

return reading(function(group, amount) return lack_of_room(group, amount) or false end)
