-- Checking the `needs` and `costs` that a producer gives. Every claim and every worker reads them,
-- so one that is malformed would stop its queue.

MAX_NEEDS = 8
MAX_NAME = 256
MAX_COUNT = 1e12

function is_utf8(text)  -- Lazy
  if not string.find(text, '[\128-\255]') then return true end
  local more = '[\128-\191]'
  for _, leading in ipairs({
    '[\194-\223]', '\224[\160-\191]', '[\225-\236\238\239]' .. more, '\237[\128-\159]',
    '\240[\144-\191]' .. more, '[\241-\243]' .. more .. more, '\244[\128-\143]' .. more,
  }) do
    text = string.gsub(text, leading .. more, '.')
  end
  return not string.find(text, '[\128-\255]')
end

function is_name(text)  -- Lazy
  return type(text) == 'string' and #text > 0 and #text <= MAX_NAME and is_utf8(text)
end

-- How many words there are, with one space between them, if they all pass a test. Else 0.
function count_words(text, test)  -- Lazy
  local count = 0
  for word in string.gmatch(text .. ' ', '([^ ]*) ') do
    if not test(word) then return 0 end
    count = count + 1
  end
  return count
end

function are_keys(text, count)  -- Lazy
  if string.find(text, '[%z\1-\31]') or not string.find(text, '^%[') then return false end
  local is_json, keys = pcall(cjson.decode, text)
  if not is_json or #keys ~= count then return false end
  for _, key in ipairs(keys) do
    if key ~= cjson.null and not is_name(key) then return false end
  end
  return true
end

-- What is wrong with them, if anything.
function fault_in_needs(needs, costs)  -- Lazy
  local shape, rest = string.match(type(needs) == 'string' and needs or '', '^([^\n]*)(.*)$')
  local seen = {}
  local count = count_words(shape, function(name)
    local is_new = not seen[name]
    seen[name] = true
    return is_new and is_name(name) and string.find(name, '^[0-9A-Za-z._:/@+=\128-\255-]+$')
  end)
  if count == 0 or count > MAX_NEEDS then
    return 'needs takes 1 to ' .. MAX_NEEDS .. ' different names of limiters, with spaces between'
  end
  if rest ~= '' and not are_keys(string.sub(rest, 2), count) then
    return 'the keys in needs are one line of JSON: an array with text or null for each limiter'
  end
  local function is_cost(word)
    return string.find(word, '^[1-9]%d*$') and tonumber(word) <= MAX_COUNT
  end
  if costs and (type(costs) ~= 'string' or count_words(costs, is_cost) ~= count) then
    return 'costs takes text: a whole number above 0 for each limiter, with spaces between'
  end
end
