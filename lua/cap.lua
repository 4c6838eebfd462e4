#!lua flags=allow-oom
-- Set how many bytes of outcomes are kept. Fields: the size, or nil for the default.
-- Uses: request

return unregistered() or writing(function(size)
  Q.cap = size
end)
