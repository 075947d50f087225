-- The conversation store in Redis or Valkey. A script runs as a whole, which makes each call atomic.
--
-- vinotap:totals          a hash of format, size_bytes and expired
-- vinotap:active          each conversation's key, scored by its last turn's time
-- vinotap:ids:TENANT      a tenant's conversation ids
-- vinotap:c:N:TENANT:ID   a hash of the head's fields, size, tenant, turn:NUMBER and id:TURN_ID; N is TENANT's length
-- vinotap:receipt:ID      the result of a recent write, in case its answer was lost
local TOTALS, ACTIVE = 'vinotap:totals', 'vinotap:active'
local HEAD = {'id', 'version', 'turns', 'dropped_turns', 'system', 'title', 'active_at'}
local SWEEP_LIMIT, RECEIPT_SECONDS = 1000, 300
local command, format, cutoff, tenant, id, receipt, deadline = unpack(ARGV, 1, 7)

local function key_of(name) return 'vinotap:c:' .. #tenant .. ':' .. tenant .. ':' .. name end
local function total(name) return tonumber(redis.call('HGET', TOTALS, name) or 0) end

local function live_head(key)
  local head = redis.call('HMGET', key, unpack(HEAD))
  return head[1] and tonumber(head[7]) > tonumber(cutoff) and head
end

local function remove(key, expired)
  local owner, name, size = unpack(redis.call('HMGET', key, 'tenant', 'id', 'size'))
  redis.call('ZREM', ACTIVE, key)  -- first, since a script that begins by deleting may run on a full server
  if not name then return 0 end
  redis.call('DEL', key)
  redis.call('ZREM', 'vinotap:ids:' .. owner, name)
  redis.call('HINCRBY', TOTALS, 'size_bytes', -size)
  redis.call('HINCRBY', TOTALS, 'expired', expired)
  return 1
end

local key, commands = key_of(id), {}

function commands.read(turn_id)
  local head, turns = live_head(key), {}
  if not head then return {total('size_bytes')} end
  for number = (turn_id and head[4] or 0) + 1, tonumber(head[3]) do
    table.insert(turns, redis.call('HGET', key, 'turn:' .. number))
  end
  local repeated = turn_id and redis.call('HGET', key, 'id:' .. turn_id)
  return {total('size_bytes'), head, turns, repeated and redis.call('HGET', key, 'turn:' .. repeated)}
end

-- The fields that hold the turns from number `first` on, and the size of those turns.
local function turns_from(first)
  local fields, size = {}, 0
  for _, name in ipairs(redis.call('HKEYS', key)) do
    local number = name:sub(1, 3) == 'id:' and redis.call('HGET', key, name)
    if number and tonumber(number) >= first then
      table.insert(fields, name)
      table.insert(fields, 'turn:' .. number)
      size = size + redis.call('HSTRLEN', key, 'turn:' .. number)
    end
  end
  return fields, size
end

function commands.append(limit, expected, turn_id, turn, ...)
  local new, old, replaced, freed = {...}, live_head(key), {}, 0
  if (old and old[2] or '') ~= expected then return 'conflict' end
  if old and tonumber(old[3]) >= tonumber(new[3]) then replaced, freed = turns_from(tonumber(new[3])) end
  if total('size_bytes') + #turn - freed > tonumber(limit) then return 'full' end
  redis.call('HSET', TOTALS, 'format', format)  -- first, so that a full server refuses before anything is written
  if not old then remove(key, 1) elseif old[6] ~= '' then new[6] = old[6] end
  for _, name in ipairs(replaced) do redis.call('HDEL', key, name) end
  for index, name in ipairs(HEAD) do redis.call('HSET', key, name, new[index]) end
  redis.call('HSET', key, 'tenant', tenant, 'turn:' .. new[3], turn, 'id:' .. turn_id, new[3])
  redis.call('HINCRBY', key, 'size', #turn - freed)
  redis.call('HINCRBY', TOTALS, 'size_bytes', #turn - freed)
  redis.call('ZADD', ACTIVE, new[7], key)
  redis.call('ZADD', 'vinotap:ids:' .. tenant, 0, id)
  responses.evict(limit - total('size_bytes'))
  return 'ok'
end

function commands.rename(title)
  if not live_head(key) then return 0 end
  redis.call('HSET', key, 'title', title)
  return 1
end

function commands.delete()
  return live_head(key) and remove(key, 0) or 0
end

function commands.page(limit)
  local heads, after = {}, id
  repeat
    local names = redis.call('ZRANGEBYLEX', 'vinotap:ids:' .. tenant, '(' .. after, '+', 'LIMIT', 0, limit - #heads)
    for _, name in ipairs(names) do
      heads[#heads + 1], after = live_head(key_of(name)) or nil, name
    end
  until #names == 0 or #heads >= tonumber(limit)
  return heads
end

function commands.put_response(limit, ...)
  redis.call('HSET', TOTALS, 'format', format)  -- first, as in append
  return responses.put(limit - total('size_bytes'), ...)
end

function commands.read_response() return responses.read(id) end
function commands.read_chain() return responses.read_chain(id) end
function commands.delete_response() return responses.delete(id) end

function commands.sweep()
  local old = redis.call('ZRANGEBYSCORE', ACTIVE, '-inf', cutoff, 'LIMIT', 0, SWEEP_LIMIT)
  for _, name in ipairs(old) do remove(name, 1) end
  local is_done = responses.expire(SWEEP_LIMIT) and #old < SWEEP_LIMIT
  return is_done and {redis.call('ZCARD', ACTIVE), total('expired'), total('size_bytes')}
end

local function run() return commands[command](unpack(ARGV, 8)) end

-- A write takes effect once, however often it arrives, and never after its deadline.
local function run_once()
  local name = 'vinotap:receipt:' .. receipt
  local earlier = redis.call('GET', name)
  if earlier then return tonumber(earlier) or earlier end
  local now = redis.call('TIME')
  if now[1] + now[2] / 1e6 > tonumber(deadline) then return 'late' end
  local result = run()
  if result == 'ok' or result == 1 then redis.call('SET', name, result, 'EX', RECEIPT_SECONDS) end
  return result
end

local found = redis.call('HGET', TOTALS, 'format') or format
return {found, found == format and (receipt == '' and run or run_once)()}
