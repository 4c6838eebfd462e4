#!lua flags=allow-oom
-- Start a queue's metadata. ARGV[1]: its name. ARGV[2]: its number, from number.lua.
-- Uses: store

redis.call('HSETNX', K.meta, 'format', FIRST_FORMAT)
redis.call('HSET', K.meta, 'name', ARGV[1], 'number', ARGV[2])
return 1
