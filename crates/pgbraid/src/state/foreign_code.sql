-- An object in the schema pgbraid through which reading or writing the state could run other code than
-- pgbraid's, if there is one. $1 is the text of functions.sql.
SELECT what FROM pg_class c, LATERAL (
  SELECT c.oid::regclass::text WHERE c.relkind NOT IN ('r', 'i', 'S') OR c.relhasrules OR c.relhassubclass OR c.relispartition
  UNION ALL
  SELECT format('column %I of %s', attname, c.oid::regclass) FROM pg_attribute
  WHERE attrelid = c.oid AND atttypid >= 10000 AND c.relname !~ '^stamp_\d+(_pkey)?$'
  UNION ALL
  SELECT format('%s of %s', found ->> 'what', c.oid::regclass)
  FROM ({exposure}) exposure, jsonb_array_elements(exposure.code) found
  WHERE c.relkind = 'r' AND found ->> 'what' !~ '^trigger (refuse_writer|refuse_filter|hide_values)$'
  UNION ALL
  SELECT format('trigger %I of %s', tgname, c.oid::regclass) FROM pg_trigger g JOIN pg_proc p ON p.oid = tgfoid
  WHERE tgrelid = c.oid AND NOT tgisinternal
    AND NOT (tgqual IS NULL AND p.proconfig IS NOT DISTINCT FROM '{"search_path=pg_catalog, pg_temp"}'
             AND strpos($1, 'pg_temp AS $$' || p.prosrc || '$$;') > 0)
) code(what)
WHERE c.relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = 'pgbraid') LIMIT 1
