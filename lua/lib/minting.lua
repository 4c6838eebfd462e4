-- Ids. A Snowflake has 63 bits and a Lua number 53, so it is divided in two halves once, and
-- later ids count up its last digit.
-- Uses: request, rows, store

EPOCH_MS = 1704067200000
BASE62 = '0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz'

-- The last id, as its first 13 characters and the value of its last digit; its milliseconds and
-- sequence; and the latest millisecond of any id that a caller brought and this queue could mint.
MINTED = '>c13Bddd'
stem, last_digit, minted_ms, sequence, horizon = struct.unpack(
  MINTED, not is_foreign and head[4] or struct.pack(MINTED, 'JOB0000000000', 0, -1, 0, -1))

clock_ms = now < EPOCH_MS * 1000 and 0 or (now - now % 1000) / 1000 - EPOCH_MS

function spell()
  local half, byte = 916132832, string.byte  -- 62^5
  local rest = minted_ms % half * 4194304 + queue_number * 4096 + sequence
  local value, codes = rest % half, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
  local high = (minted_ms - minted_ms % half) / half * 4194304 + (rest - value) / half
  last_digit = value % 62
  for place = 10, 1, -1 do
    value = place == 6 and high or (value - value % 62) / 62
    codes[place] = byte(BASE62, value % 62 + 1)
  end
  stem = string.char(74, 79, 66, unpack(codes))  -- JOB
end

function mint()
  sequence, last_digit = sequence + 1, last_digit + 1
  if clock_ms > minted_ms or sequence > 4095 then
    minted_ms, sequence = math.max(clock_ms, minted_ms + 1), 0
    spell()
  elseif last_digit == 62 then
    spell()
  end
  local id = stem .. string.sub(BASE62, last_digit + 1, last_digit + 1)
  if minted_ms <= horizon and stored_row(id) then return mint() end
  return id
end

function save_minted()
  local packed = struct.pack(MINTED, stem, last_digit, minted_ms, sequence, horizon)
  call('HSET', K.meta, 'minted', packed)
end
