#!lua flags=allow-oom
-- Delete stowed payloads unless enqueue.lua took their ticket: it may have been refused, not loaded
-- or a resend. ARGV[1]: the ticket. ARGV[2+]: the payloads' fields.

if redis.call('HEXISTS', K.data, ARGV[1]) == 1 then redis.call('HDEL', K.data, unpack(ARGV)) end
