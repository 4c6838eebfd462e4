-- What surrounds every command: the format check, safe resends, and the reply.
--
-- ARGV[1]  the token of the sender's last write and then this one's, of 16 bytes each;
--          or a request number, which rises
-- ARGV[2]  for how many milliseconds its reply is remembered
-- ARGV[3]  the time in microseconds, or '' for the server's
-- ARGV[4]  msgpack: the events channel, the budget for outcomes, and the command's fields
-- ARGV[5+] bodies, which the fields name by position to spare a copy
-- Uses: limits, rows, store, task_counts, tuning, wait_lists

meta = call('HMGET', K.meta, 'format', 'number', 'name', 'minted', 'max_pending')
queue_number = tonumber(meta[2])
queue_name = meta[3]
queue_cap = tonumber(meta[5])
-- Nothing of a queue in another format may be decoded.
is_other_format = meta[1] and meta[1] ~= FIRST_FORMAT and meta[1] ~= FORMAT

-- Set when an idle worker should look again.
wake = false

function refuse_format()
  return is_other_format and redis.error_reply('ECHOMQ_FORMAT ' .. meta[1])
end

-- Run `transition` unless this request has been run. It gives a reply and, if the reply is too
-- large to remember, a memo from which `recall` makes it again. A memo of false says that it
-- refused and wrote nothing, so the request does not count as run.
function once(transition, recall)
  local refusal = refuse_format()
  if refusal then return refusal end
  local last, request_id = call('GET', K.sender), ARGV[1]
  local mark, follows
  if #request_id == 32 then
    -- Only the holder of the last token can replace the reply that it may still ask for.
    mark = string.sub(request_id, 17)
    follows = not last or string.sub(last, 1, 16) .. mark == request_id
  else
    local number = tonumber(request_id)
    mark = struct.pack('>d', number) .. redis.sha1hex(cmsgpack.pack({unpack(ARGV, 4)}))
    follows = not last or struct.unpack('>d', last) < number
  end
  local reply, memo
  if follows then
    reply, memo = transition()
    if memo == false then return reply end
  elseif string.sub(last, 1, #mark) == mark then
    memo = string.sub(last, #mark + 1)
    reply = recall and recall(memo) or memo
  else
    return redis.error_reply('ECHOMQ_SUPERSEDED')
  end
  if queue_number then
    if wake then call('ZADD', K.marker, '0', 'wake') end
    -- A resend writes too, or a WAIT behind it would pass at once.
    call('SET', K.sender, mark .. (memo or reply), 'PX', ARGV[2])
  end
  return reply
end

function unregistered()
  return not queue_number and redis.error_reply('ECHOMQ_UNREGISTERED')
end

request = cmsgpack.unpack(ARGV[4])

function fields()
  return unpack(request, 3, table.maxn(request))  -- `#` may stop at a nil.
end

function body(field)
  return type(field) == 'number' and ARGV[field] or field
end

-- Large bodies travel beside the packed reply, as name and value.
attachments = {false}

function attach(name, value)
  attachments[#attachments + 1] = name
  attachments[#attachments + 1] = value or ''
end

function pack_reply(value)
  attachments[1] = cmsgpack.pack(value)
  return #attachments > 1 and attachments or attachments[1]
end

function reading(query)
  return refuse_format() or pack_reply(query(fields()))
end

function writing(transition)
  return once(function()
    local reply = transition(fields())
    save_all()
    return pack_reply(reply or false)
  end)
end

-- For a command that changes no job's state. Its script then needs no counters or limiters.
function amending(transition)
  return once(function()
    local reply = transition(fields())
    save_rows()
    if changed[1] then publish_changes() end
    flush_all()
    return pack_reply(reply)
  end)
end

-- The queue's counters and limits.
packed_state = not is_other_format and call('HGET', K.meta, 'state')
Q = packed_state and cmsgpack.unpack(packed_state) or {
  own = {}, defaults = {}, turn = 0, ungrouped_turn = 0, kept = 0, floor = 0, [LAST_MESSAGE] = 0,
  completed = 0, cancelled = 0, failed = 0, claimed = 0, waited = 0,
}

function kept_cap()
  local is_shared = Q.share and math.abs(now - Q.shared_at) < SHARE_FOR
  return Q.cap or is_shared and math.min(Q.share, request[2]) or request[2]
end

before_saving, after_saving = false, false

function save_all()
  if before_saving then before_saving() end
  if limiter_list[1] then
    review_touched()
    save_limiters()
  end
  if subqueues then save_subqueues() end
  if unsaved[1] then save_rows() end
  if changed[1] then publish_changes() end
  if task_counts then save_counts() end
  flush_all()
  if after_saving then after_saving() end
  local packed = cmsgpack.pack(Q)
  if queue_number and packed ~= packed_state then call('HSET', K.meta, 'state', packed) end
end
