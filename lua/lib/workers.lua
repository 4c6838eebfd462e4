-- The schedules and limits that each app declares. echomq/model/workers.py has the rules.
--
-- An app's fields in `meta` end in a colon and its id. Those of the app whose id is empty have no
-- suffix: workers of 0.1.0 write them too, and know nothing of other apps.
-- Uses: limits, notices, request, schedules, store, tuning

SCHEDULE = 'schedule '

function app_field(name, id)
  return id == '' and name or name .. ':' .. id
end

function listed_version(id, version)
  return id == '' and version or id .. '/' .. version
end

-- `ids` leaves out the empty id. `version` is that app's, as this code last saw it.
function load_index()
  local packed = call('HGET', K.meta, 'apps')
  return packed and cmsgpack.unpack(packed) or {ids = {}, revision = 0, [VERSION] = ''}
end

app_index = not is_other_format and load_index()
loaded_apps = {}

function load_app(id)
  if loaded_apps[id] then return loaded_apps[id] end
  local version, packed = unpack(
    call('HMGET', K.meta, app_field(VERSION, id), app_field('declared', id)))
  if not packed then return nil end
  local app = cmsgpack.unpack(packed)
  if app[VERSION] ~= version then  -- A worker of 0.1.0 put it in force.
    app[VERSION], app.identity, app.digests, app.waiting = version, app.identity or '', {}, {}
    for n, name in ipairs(app.names) do app.digests[n] = (load_schedule(name) or {''})[1] end
  end
  app.id, loaded_apps[id] = id, app
  return app
end

function all_apps(except)
  local apps = {}
  for _, id in ipairs({'', unpack(app_index.ids)}) do
    if id ~= except then apps[#apps + 1] = load_app(id) end
  end
  return apps
end

function save_app(app)
  local field = app_field('declared', app.id)
  call('HSET', K.meta, field, cmsgpack.pack(app), app_field(VERSION, app.id), app[VERSION])
  if app.id == '' then app_index[VERSION] = app[VERSION] end
end

function next_revision()
  app_index.revision = math.max(now, app_index.revision + 1)
  call('HSET', K.meta, 'apps', cmsgpack.pack(app_index))
end

function last_seen(app)
  return tonumber(call('HGET', K.meta, app_field('seen', app.id))) or 0
end

function is_live(listed_until)
  return listed_until > now and listed_until <= now + LONGEST_LISTING
end

-- The sets of apps and of listed versions that have a live worker.
function live_apps()
  local apps, versions = {}, {}
  for _, presence in ipairs(read('HVALS', K.workers)) do
    local ends, version = cmsgpack.unpack(presence)
    local id = string.match(version, '^(.*)/') or ''
    if is_live(ends) then apps[id], versions[version] = true, true end
  end
  return apps, versions
end

function sorted_keys(map)
  local keys = {}
  for key in pairs(map) do keys[#keys + 1] = key end
  table.sort(keys)
  return keys
end

-- A limit's value is packed, so that rates can be compared.
function limit_items(limits, dead)
  local items = {}
  for field, value in pairs(dead or {}) do items['dead ' .. field] = cmsgpack.pack(value) end
  for n, scope in ipairs({'queue', 'groups'}) do
    for _, field in ipairs({'concurrency', 'rate', 'ordered', 'max_pending'}) do
      local value = limits[n][field]
      if value ~= nil then items[scope .. ' ' .. field] = cmsgpack.pack(value) end
    end
  end
  return items
end

function items_of(app)
  local items = limit_items(app.limits, app.dead)
  for n, name in ipairs(app.names) do items[SCHEDULE .. name] = app.digests[n] end
  return items
end

function owned_by(app)
  local items = items_of(app)
  for item in pairs(app.waiting) do items[item] = nil end
  return items
end

function schedule_in(item)
  return string.match(item, '^' .. SCHEDULE .. '(.*)')
end

function set_limit(item, packed)
  local scope, field = string.match(item, '(%S+) (%S+)')
  change_limits(scope, {{field, packed and cmsgpack.unpack(packed)}}, '', 0)
end

-- A worker of 0.1.0 writes over other apps' items, so those apps must take them again.
function notice_overwrites()
  if app_index[VERSION] == (call('HGET', K.meta, VERSION) or '') then return end
  local limits = limit_items(queue_limits(), Q.dead)
  for _, app in ipairs(all_apps()) do
    for item, value in pairs(app.id == '' and {} or owned_by(app)) do
      local name = schedule_in(item)
      local stored = name and (load_schedule(name) or {})[1] or limits[item]
      if stored ~= value then app.waiting[item] = true end
    end
    save_app(app)
  end
  next_revision()
end

function make_room()
  if #app_index.ids < MAX_APPS then return end
  local live, chosen, lowest = live_apps(), nil, math.huge
  for n, id in ipairs(app_index.ids) do
    local app = load_app(id)
    local rank = last_seen(app) - (next(items_of(app)) and 0 or FOREVER)
    if not live[id] and rank < lowest then chosen, lowest = n, rank end
  end
  if chosen then
    local id = table.remove(app_index.ids, chosen)
    call('HDEL', K.meta, app_field(VERSION, id), app_field('declared', id), app_field('seen', id))
  end
end

function add_app(id)
  make_room()
  if id ~= '' then
    table.insert(app_index.ids, id)
    table.sort(app_index.ids)
  end
  loaded_apps[id] = {id = id, [VERSIONS] = {}, names = {}, limits = {{}, {}}, waiting = {}}
  return loaded_apps[id]
end

-- Says whether the version is the app's newest alive.
function note_version(app, version)
  local _, live = live_apps()
  local known = false
  for _, other in ipairs(app[VERSIONS]) do
    if known and live[listed_version(app.id, other)] then return false end
    known = known or other == version
  end
  if not known then
    table.insert(app[VERSIONS], version)
    if #app[VERSIONS] > MAX_VERSIONS then table.remove(app[VERSIONS], 1) end
  end
  return true
end

function drop_items(app, before)
  local live, others, kept = live_apps(), all_apps(app.id), items_of(app)
  for _, other in ipairs(others) do
    for item in pairs(owned_by(other)) do kept[item] = true end
  end
  for _, item in ipairs(sorted_keys(before)) do
    local name = schedule_in(item)
    if name and not kept[item] then
      if (load_schedule(name) or {})[4] then drop_schedules({name}) end
    elseif not kept[item] then
      local taker
      for _, other in ipairs(others) do
        if not taker and live[other.id] and other.waiting[item] then taker = other end
      end
      set_limit(item, taker and items_of(taker)[item])
      if taker then
        taker.waiting[item] = nil
        save_app(taker)
      end
    end
  end
end

-- Says whether it took any.
function take_items(app, before, schedules)
  local live, wanted, others = live_apps(), items_of(app), all_apps(app.id)
  local owned, taken, changed_apps, put = {}, {}, {}, {}
  for n, other in ipairs(others) do owned[n] = owned_by(other) end
  for _, item in ipairs(sorted_keys(app.waiting)) do
    local value, owners, is_free = wanted[item], {}, true
    local is_same = before[item] == value
    for n, other in ipairs(others) do
      if owned[n][item] == value then
        is_same = true
      elseif owned[n][item] then
        owners[#owners + 1], is_free = other, is_free and not live[other.id]
      end
    end
    if is_free then
      taken[item], app.waiting[item] = true, nil
      for _, owner in ipairs(owners) do owner.waiting[item], changed_apps[owner] = true, true end
      if not schedule_in(item) and not is_same then set_limit(item, value) end
    end
  end
  for other in pairs(changed_apps) do save_app(other) end
  for _, schedule in ipairs(schedules) do
    if taken[SCHEDULE .. schedule[1]] then put[#put + 1] = schedule end
  end
  put_schedules(put, true)
  return next(taken) ~= nil
end

function declare(id, identity, version, schedules, limits, dead, handlers, is_first)
  notice_overwrites()
  local app = load_app(id) or add_app(id)
  local before, is_changed = owned_by(app), false
  if version ~= app[VERSION] then
    if not note_version(app, version) then return end
    app[VERSION], app.limits, app.names, app.digests, app.waiting = version, limits, {}, {}, {}
    app.dead = dead
    for n, schedule in ipairs(schedules) do app.names[n], app.digests[n] = unpack(schedule) end
    for item in pairs(items_of(app)) do app.waiting[item] = true end
    drop_items(app, before)
    app.identity, is_changed = identity, true
  elseif is_first and app.identity ~= identity then
    app.identity, is_changed = identity, true
  end
  if is_first or is_changed then
    local known = {[id] = app.identity}
    for _, other in ipairs(all_apps(id)) do
      if last_seen(other) + HANDLERS_FOR > now then known[other.id] = other.identity end
    end
    set_handlers(id, handlers, known)
  end
  if next(app.waiting) and take_items(app, before, schedules) or is_changed then
    save_app(app)
    next_revision()
  end
end
