-- The totals, and their samples. echomq/model/history.py has the rules.
--
-- `Q.sampled` is the period that is known to have its sample, which spares a look at the list.
-- Uses: queries, request, store, tuning

period = now - now % SAMPLE_EVERY

function lacks_sample(key)
  local last = call('LINDEX', key, '-1')
  return not last or cmsgpack.unpack(last)[1] < period
end

function add_sample(key, pending, counts)
  call('RPUSH', key, cmsgpack.pack({period, pending, counts}))
  call('LTRIM', key, digits(-MAX_SAMPLES), '-1')
end

function take_sample()  -- Lazy
  local before = totals()
  Q.sampled = period
  after_saving = function()
    if lacks_sample(K.history) then add_sample(K.history, pending_count(), before) end
  end
end

function add_total(name, amount)
  if amount == 0 then return end
  if Q.sampled ~= period then take_sample() end
  Q[name] = Q[name] + amount
end

function count_return(waited)
  if Q.sampled ~= period then take_sample() end
  if Q.returns_sampled ~= period and lacks_sample(K.returns) then
    add_sample(K.returns, 0, returned_totals())
  end
  Q.returns_sampled, Q.returned = period, plus(Q.returned, 1)
  Q.returned_wait = plus(Q.returned_wait, math.floor(waited / 1000))
end

function shift_samples()
  local last = call('LINDEX', K.history, '-1')
  local time = last and cmsgpack.unpack(last)[1] or 0
  Q.sampled, Q.returns_sampled = nil, nil
  if time <= now then return end
  local step = time - time % SAMPLE_EVERY - period
  for _, key in ipairs({K.history, K.returns}) do
    local samples = call('LRANGE', key, '0', '-1')
    for n, packed in ipairs(samples) do
      local sample = cmsgpack.unpack(packed)
      sample[1] = sample[1] - step
      samples[n] = cmsgpack.pack(sample)
    end
    if samples[1] then
      call('RPUSH', key, unpack(samples))
      call('LTRIM', key, digits(-#samples), '-1')
    end
  end
end
