-- The scalar types that a value of type {type} with the modifier {typmod} is made of, with domains resolved.
ARRAY(
  WITH RECURSIVE part(oid, typmod, place, containers) AS (
    SELECT {type}, {typmod}, '{}'::int[], ''
    UNION ALL
    SELECT inside.oid, inside.typmod, place || inside.number, containers || inside.container
    FROM part JOIN pg_type t ON t.oid = part.oid, LATERAL (
      SELECT t.typbasetype, t.typtypmod, 0, '' WHERE t.typtype = 'd'
      UNION ALL SELECT t.typelem, part.typmod, 0, 'a' WHERE t.typtype = 'b' AND t.typelem <> 0 AND t.typlen = -1
      UNION ALL SELECT atttypid, atttypmod, attnum::int, 'c' FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
      UNION ALL SELECT rngsubtype, -1, 0, 'r' FROM pg_range WHERE t.oid >= 16384 AND t.oid IN (rngtypid, rngmultitypid)
    ) inside(oid, typmod, number, container))
  SELECT json_build_object('oid', t.oid::int8, 'typmod', typmod, 'name', format_type(t.oid, typmod), 'is_enum', t.typtype = 'e',
                           'containers', containers)
  FROM part JOIN pg_type t USING (oid)
  WHERE NOT EXISTS (SELECT FROM part below WHERE below.place[:cardinality(part.place)] = part.place AND below.place <> part.place)
  ORDER BY place)
