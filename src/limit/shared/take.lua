-- Takes between ARGV[1] and ARGV[2] permits from one limit, or none, on the server's clock.
-- ARGV[3] is the capacity. A bucket then gives 0 and its permits per microsecond; a window gives
-- its length in microseconds, its number of groups, and 1 if it is strict.
-- Returns: granted, permits left, microseconds until ARGV[1] more would fit, microseconds for
-- which the grant is good (0 for no bound), and every permit granted since the key was made.
local key, least, most, capacity = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local length = tonumber(ARGV[4])
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

local fields, state = redis.call('HGETALL', key), {}
for i = 1, #fields, 2 do
  state[fields[i]] = tonumber(fields[i + 1])
end
if #fields > 0 and state.v ~= 1 then
  return redis.error_reply('WRONGTYPE the key holds a hash that is not a limit')
end
-- A clock that steps back stands still.
now = math.max(now, state.at or now)

local function grant(free)
  return free >= least and math.min(most, free) or 0
end

local granted, left, wait, good_for, lives
if length == 0 then
  local rate = tonumber(ARGV[5])
  local used = math.max(0, (state.used or 0) - (now - (state.at or now)) * rate)
  granted = grant(math.floor(capacity - used))
  used = used + granted
  left, good_for, lives = capacity - used, 0, used / rate
  wait = math.max(0, least - left) / rate
  if granted > 0 then
    redis.call('HSET', key, 'used', used)
  end
else
  local groups, strict = tonumber(ARGV[5]), tonumber(ARGV[6])
  local origin, span = state.origin or now, length / groups
  local current = math.floor((now - origin) / span)
  local function expires_in(group)
    return origin + (group + strict) * span + length - now
  end
  local used, counted = 0, {}
  for field, permits in pairs(state) do
    local group = tonumber(field)
    if group and expires_in(group) <= 0 then
      redis.call('HDEL', key, field)
    elseif group then
      used = used + permits
      counted[#counted + 1] = { group, permits }
    end
  end
  granted = grant(capacity - used)
  left, wait, lives = capacity - used - granted, 0, expires_in(current)
  good_for = groups == 1 and lives or 0
  if granted > 0 then
    redis.call('HSET', key, 'origin', origin)
    redis.call('HINCRBY', key, current, granted)
    counted[#counted + 1] = { current, granted }
  end
  table.sort(counted, function(a, b) return a[1] < b[1] end)
  local free = left
  for _, entry in ipairs(counted) do
    if free >= least then break end
    free, wait = free + entry[2], expires_in(entry[1])
  end
end

local total = (state.total or 0) + granted
if granted > 0 then
  redis.call('HSET', key, 'v', 1, 'at', now, 'total', total)
  -- Two seconds more keep the total alive between leases. A client with a slower quota may have set longer.
  local millis = math.ceil(lives / 1000) + 2000
  if redis.call('PTTL', key) < millis then
    redis.call('PEXPIRE', key, millis)
  end
end
return { granted, math.max(0, math.floor(left)), math.ceil(wait), math.ceil(good_for), total }
