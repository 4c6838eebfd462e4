-- The schedules and limits that each app declares. echomq/model/declarations.py has the rules.
--
-- An app's fields in `meta` end in a colon and its id. Those of the app whose id is empty have no
-- suffix: workers of 0.1.0 write them too, and know nothing of other apps.
-- Uses: lanes, request, schedules, store

MAX_EDITIONS = 32
MAX_APPS = 32
SCHEDULE = 'schedule '

function app_field(name, id)
  return id == '' and name or name .. ':' .. id
end

function listed_edition(id, edition)
  return id == '' and edition or id .. '/' .. edition
end

-- `ids` leaves out the empty id. `edition` is that app's, as this code last saw it.
function load_index()
  local packed = call('HGET', K.meta, 'apps')
  return packed and cmsgpack.unpack(packed) or {ids = {}, revision = 0, edition = ''}
end

app_index = not is_foreign and load_index()
loaded_apps = {}

function load_app(id)
  if loaded_apps[id] then return loaded_apps[id] end
  local edition, packed = unpack(
    call('HMGET', K.meta, app_field('edition', id), app_field('declared', id)))
  if not packed then return nil end
  local app = cmsgpack.unpack(packed)
  if app.edition ~= edition then  -- A worker of 0.1.0 put it in force.
    app.edition, app.identity, app.digests, app.waiting = edition, app.identity or '', {}, {}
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
  call('HSET', K.meta, field, cmsgpack.pack(app), app_field('edition', app.id), app.edition)
  if app.id == '' then app_index.edition = app.edition end
end

function next_revision()
  app_index.revision = math.max(now, app_index.revision + 1)
  call('HSET', K.meta, 'apps', cmsgpack.pack(app_index))
end

function last_seen(app)
  return tonumber(call('HGET', K.meta, app_field('seen', app.id))) or 0
end

-- The sets of apps and of listed editions that have a live worker.
function live_apps()
  local apps, editions = {}, {}
  for _, presence in ipairs(read('HVALS', K.workers)) do
    local ends, edition = cmsgpack.unpack(presence)
    local id = string.match(edition, '^(.*)/') or ''
    if ends > now then apps[id], editions[edition] = true, true end
  end
  return apps, editions
end

function sorted_keys(map)
  local keys = {}
  for key in pairs(map) do keys[#keys + 1] = key end
  table.sort(keys)
  return keys
end

-- A limit's value is packed, so that rates can be compared.
function limit_items(limits)
  local items = {}
  for n, scope in ipairs({'queue', 'groups'}) do
    for _, field in ipairs({'concurrency', 'rate', 'ordered'}) do
      local value = limits[n][field]
      if value ~= nil then items[scope .. ' ' .. field] = cmsgpack.pack(value) end
    end
  end
  return items
end

function items_of(app)
  local items = limit_items(app.limits)
  for n, name in ipairs(app.names) do items[SCHEDULE .. name] = app.digests[n] end
  return items
end

function held_by(app)
  local items = items_of(app)
  for item in pairs(app.waiting) do items[item] = nil end
  return items
end

function schedule_in(item)
  return string.match(item, '^' .. SCHEDULE .. '(.*)')
end

function set_limit(item, packed)
  local scope, field = string.match(item, '(%a+) (%a+)')
  change_limits(scope, {{field, packed and cmsgpack.unpack(packed)}}, '', 0)
end

-- A worker of 0.1.0 writes over other apps' items, so those apps must take them again.
function notice_overwrites()
  if app_index.edition == (call('HGET', K.meta, 'edition') or '') then return end
  local limits = limit_items({Q.own, Q.defaults})
  for _, app in ipairs(all_apps()) do
    for item, value in pairs(app.id == '' and {} or held_by(app)) do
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
    call('HDEL', K.meta, app_field('edition', id), app_field('declared', id), app_field('seen', id))
  end
end

function add_app(id)
  make_room()
  if id ~= '' then
    table.insert(app_index.ids, id)
    table.sort(app_index.ids)
  end
  loaded_apps[id] = {id = id, editions = {}, names = {}, limits = {{}, {}}, waiting = {}}
  return loaded_apps[id]
end

-- Says whether the edition is the app's newest alive.
function note_edition(app, edition)
  local _, live = live_apps()
  local known = false
  for _, other in ipairs(app.editions) do
    if known and live[listed_edition(app.id, other)] then return false end
    known = known or other == edition
  end
  if not known then
    table.insert(app.editions, edition)
    if #app.editions > MAX_EDITIONS then table.remove(app.editions, 1) end
  end
  return true
end

function give_up_items(app, before)
  local live, others, kept = live_apps(), all_apps(app.id), items_of(app)
  for _, other in ipairs(others) do
    for item in pairs(held_by(other)) do kept[item] = true end
  end
  for _, item in ipairs(sorted_keys(before)) do
    local name = schedule_in(item)
    if name and not kept[item] then
      if (load_schedule(name) or {})[4] then drop_schedules({name}) end
    elseif not kept[item] then
      local heir
      for _, other in ipairs(others) do
        if not heir and live[other.id] and other.waiting[item] then heir = other end
      end
      set_limit(item, heir and items_of(heir)[item])
      if heir then
        heir.waiting[item] = nil
        save_app(heir)
      end
    end
  end
end

-- Says whether it took any.
function take_items(app, before, schedules)
  local live, wanted, others = live_apps(), items_of(app), all_apps(app.id)
  local held, taken, losers, put = {}, {}, {}, {}
  for n, other in ipairs(others) do held[n] = held_by(other) end
  for _, item in ipairs(sorted_keys(app.waiting)) do
    local value, rivals, is_free = wanted[item], {}, true
    local is_same = before[item] == value
    for n, other in ipairs(others) do
      if held[n][item] == value then
        is_same = true
      elseif held[n][item] then
        rivals[#rivals + 1], is_free = other, is_free and not live[other.id]
      end
    end
    if is_free then
      taken[item], app.waiting[item] = true, nil
      for _, rival in ipairs(rivals) do rival.waiting[item], losers[rival] = true, true end
      if not schedule_in(item) and not is_same then set_limit(item, value) end
    end
  end
  for loser in pairs(losers) do save_app(loser) end
  for _, schedule in ipairs(schedules) do
    if taken[SCHEDULE .. schedule[1]] then put[#put + 1] = schedule end
  end
  put_schedules(put, true)
  return next(taken) ~= nil
end

function declare(id, identity, edition, schedules, limits, is_first)
  notice_overwrites()
  local app = load_app(id) or add_app(id)
  local before, is_changed = held_by(app), false
  if edition ~= app.edition then
    if not note_edition(app, edition) then return end
    app.edition, app.limits, app.names, app.digests, app.waiting = edition, limits, {}, {}, {}
    for n, schedule in ipairs(schedules) do app.names[n], app.digests[n] = unpack(schedule) end
    for item in pairs(items_of(app)) do app.waiting[item] = true end
    give_up_items(app, before)
    app.identity, is_changed = identity, true
  elseif is_first and app.identity ~= identity then
    app.identity, is_changed = identity, true
  end
  if next(app.waiting) and take_items(app, before, schedules) or is_changed then
    save_app(app)
    next_revision()
  end
end
