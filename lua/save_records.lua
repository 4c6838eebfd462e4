#!lua
-- Save values for later attempts. Reply: a verdict for each.
-- Fields: records, each an id, token, name, value, and whether it replaces an earlier value.
-- Uses: lifecycle, request

local function save_record(job, write)
  return (write[5] and replace_record or add_record)(job, write[3], body(write[4]))
end

return amending(function(records) return each_fenced(records, save_record) end)
