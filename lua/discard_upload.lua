#!lua flags=allow-oom
-- Delete uploaded payloads unless enqueue.lua took them: it may have been refused, not loaded or a
-- resend. ARGV[1]: the upload's id. ARGV[2+]: the payloads' fields.

if redis.call('HEXISTS', K.data, ARGV[1]) == 1 then redis.call('HDEL', K.data, unpack(ARGV)) end
