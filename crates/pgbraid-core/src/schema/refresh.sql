-- The server runs the view's query as its owner, here under the database's own settings. The query can call any function,
-- and must leave the rest of the database as it was.
DECLARE
  view regclass := ({query});
  command text := format('REFRESH MATERIALIZED VIEW %s', view);
  indexes text[] := ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = view);
BEGIN
  IF view IS NULL THEN
    RETURN;
  END IF;
  SET LOCAL search_path TO DEFAULT;
  SET LOCAL TimeZone TO DEFAULT;
  SET LOCAL row_security = on;
  EXECUTE command;
  SET LOCAL search_path = pg_catalog, pg_temp;
  SET LOCAL row_security = off;
  IF EXISTS (SELECT FROM pg_locks JOIN pg_class c ON c.oid = relation WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock'
               AND c.oid >= 16384 AND relkind = 'r' AND relpersistence <> 't' AND relnamespace <> 'pgbraid'::regnamespace) THEN
    RAISE 'the query of % writes to a table, which would then differ from the source''s', view;
  END IF;
  FOR command IN SELECT unnest(indexes) EXCEPT SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = view LOOP
    EXECUTE command;
  END LOOP;
END
