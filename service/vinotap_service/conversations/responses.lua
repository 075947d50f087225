-- Stored responses in Redis or Valkey. This text runs just before store.lua, which calls it.
--
-- vinotap:response_totals   the tenants, scored by the size of their responses
-- vinotap:chains:TENANT     the ids of a tenant's chains, scored by their last response's time
-- vinotap:l:N:TENANT:ID     a chain, under its first response's id: a hash of each response's size, by id
-- vinotap:r:N:TENANT:ID     a response: a hash of its fields and chain; N is TENANT's length
local responses = {}
do
  local SIZES = 'vinotap:response_totals'
  local FIELDS = {'id', 'previous_response_id', 'input', 'output', 'details'}
  local cutoff, tenant = tonumber(ARGV[3]), ARGV[4]

  local function key_of(kind, owner, id) return 'vinotap:' .. kind .. ':' .. #owner .. ':' .. owner .. ':' .. id end
  local function chains_of(owner) return 'vinotap:chains:' .. owner end

  local function sum(numbers, step)
    local total = 0
    for index = step, #numbers, step do total = total + numbers[index] end
    return total
  end

  local function is_live(chain) return tonumber(redis.call('ZSCORE', chains_of(tenant), chain) or cutoff) > cutoff end

  local function live_chain(id)
    local chain = redis.call('HGET', key_of('r', tenant, id), 'chain')
    return chain and is_live(chain) and chain
  end

  local function remove(owner, chain, id)
    local size = redis.call('HGET', key_of('l', owner, chain), id)
    redis.call('DEL', key_of('r', owner, id))  -- first, since a script that begins by deleting may run on a full server
    redis.call('HDEL', key_of('l', owner, chain), id)
    redis.call('ZINCRBY', SIZES, -size, owner)
  end

  local function remove_chain(owner, chain)
    for _, id in ipairs(redis.call('HKEYS', key_of('l', owner, chain))) do remove(owner, chain, id) end
    redis.call('ZREM', chains_of(owner), chain)
  end

  local function idlest(spared)
    for _, owner in ipairs(redis.call('ZREVRANGE', SIZES, 0, -1)) do
      for _, chain in ipairs(redis.call('ZRANGE', chains_of(owner), 0, 1)) do
        if owner ~= tenant or chain ~= spared then return owner, chain end
      end
    end
  end

  -- Until the responses fit `room`, drops the idlest chain of the tenant that holds the most.
  function responses.evict(room, spared)
    while sum(redis.call('ZRANGE', SIZES, 0, -1, 'WITHSCORES'), 2) > math.max(room, 0) do
      remove_chain(idlest(spared))
    end
  end

  -- False if it stopped at `limit` chains.
  function responses.expire(limit)
    for _, owner in ipairs(redis.call('ZRANGE', SIZES, 0, -1)) do
      local old = redis.call('ZRANGEBYSCORE', chains_of(owner), '-inf', ARGV[3], 'LIMIT', 0, limit)
      for _, chain in ipairs(old) do remove_chain(owner, chain) end
      if #old == limit then return false end
    end
    return true
  end

  function responses.read(id, count)
    return live_chain(id) and redis.call('HMGET', key_of('r', tenant, id), unpack(FIELDS, 1, count or #FIELDS))
  end

  -- Newest first.
  function responses.read_chain(id)
    local found, seen = {}, {}
    while not seen[id] do
      local response = responses.read(id, #FIELDS - 1)
      if not response then break end
      found[#found + 1], seen[id], id = response, true, response[2]
    end
    return found
  end

  function responses.put(room, now, size, ...)
    local new = {...}
    local id, key, known = new[1], key_of('r', tenant, new[1]), responses.read(new[1])
    if known then
      for index in ipairs(FIELDS) do if known[index] ~= new[index] then return 'taken' end end
      return 'ok'
    end
    -- What has expired under this id, and was not yet swept, must not come back with it.
    local expired = redis.call('HGET', key, 'chain')
    if expired then remove_chain(tenant, expired) end
    if redis.call('ZSCORE', chains_of(tenant), id) and not is_live(id) then remove_chain(tenant, id) end
    local chain = live_chain(new[2]) or id
    if sum(redis.call('HVALS', key_of('l', tenant, chain)), 1) + size > room then return 'full' end
    redis.call('HSET', key, 'chain', chain)
    for index, name in ipairs(FIELDS) do redis.call('HSET', key, name, new[index]) end
    redis.call('HSET', key_of('l', tenant, chain), id, size)
    redis.call('ZADD', chains_of(tenant), now, chain)
    redis.call('ZINCRBY', SIZES, size, tenant)
    responses.evict(room, chain)
    return 'ok'
  end

  function responses.delete(id)
    local chain = live_chain(id)
    if chain then remove(tenant, chain, id) end
    return chain and 1 or 0
  end
end
