-- The transactions that slot $1 has for the publications $2, and that commit at or after $3 and before $4. $5 has more
-- options for pgoutput. A Begin message has the commit's LSN and time. A row's message has its table's OID. Truncate has
-- a count, options, and OIDs.
SELECT json_build_object('lsn', lsn, 'time', time) AS commit, has_origin, coalesce(tables, '{}') AS tables
FROM (
  SELECT '0/0'::pg_lsn + max(('x' || encode(substr(data, 2, 8), 'hex'))::bit(64)::int8) FILTER (WHERE kind = 'B') AS lsn,
         max(('x' || encode(substr(data, 10, 8), 'hex'))::bit(64)::int8) FILTER (WHERE kind = 'B') AS time,
         bool_or(kind = 'O') AS has_origin,
         array_agg(DISTINCT ('x' || encode(substr(data, oid_at, 4), 'hex'))::bit(32)::int8) FILTER (WHERE oid_at > 0) AS tables
  FROM (SELECT xid::text AS xid, chr(get_byte(data, 0)) AS kind,
               CASE chr(get_byte(data, 0)) WHEN 'T' THEN data ELSE substr(data, 1, 17) END AS data
        FROM pg_logical_slot_peek_binary_changes($1, $4::pg_lsn, NULL, VARIADIC ARRAY['proto_version', '1', 'publication_names', $2, 'messages', 'true'] || $5::text[])
       ) message
  LEFT JOIN LATERAL (
    SELECT 2 WHERE kind IN ('I', 'U', 'D') UNION ALL SELECT generate_series(7, length(data), 4) WHERE kind = 'T'
  ) oids(oid_at) ON true
  GROUP BY xid
) transaction
WHERE lsn >= $3::pg_lsn AND lsn < $4::pg_lsn
