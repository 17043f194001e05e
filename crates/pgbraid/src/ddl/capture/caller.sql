-- The first trigger reads the tables that the command has rewritten or filled, because the stream lacks those rows. It
-- runs as the command's role, since planning a query can run code of the table's owner.
CREATE FUNCTION pgbraid.ddl_note_rows() RETURNS event_trigger LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on SET DateStyle = ISO SET IntervalStyle = postgres
SET extra_float_digits = 3 SET bytea_output = hex SET lc_monetary = 'C' SET row_security = off SET jit = off AS $$
DECLARE
  room bigint := {row_bytes};
  entries text[] := '{}';
  tables oid[];
  relation regclass;
  is_logged bool;
  row_count bigint;
  lines text;
BEGIN
  BEGIN
    tables := CASE WHEN starts_with(tg_tag, 'ALTER')
      THEN ARRAY(SELECT jsonb_object_keys(nullif(substr(current_setting('pgbraid.notes', true), 65), '')::jsonb -> 'rewritten')::oid)
      ELSE ARRAY(SELECT objid FROM pg_event_trigger_ddl_commands() WHERE object_type = 'table') END;
    -- For a table that has just been set unlogged, the count shows whether the target has rows of its own.
    FOR relation, is_logged IN SELECT oid, relpersistence = 'p' FROM pg_class WHERE oid = ANY (tables) AND relkind = 'r'
                                 AND (relpersistence = 'p' OR (relpersistence = 'u' AND tg_tag = 'ALTER TABLE')) ORDER BY oid LOOP
      IF NOT is_logged OR pg_table_size(relation) > room THEN
        EXECUTE format('SELECT count(*), NULL FROM ONLY %s', relation) INTO row_count, lines;
      ELSE
        -- Compressed values can be far larger as text, so the size is checked again.
        EXECUTE format($sql$
          SELECT count(*), CASE WHEN coalesce(max(size), 0) <= $1 THEN concat('[', string_agg(line, ',') FILTER (WHERE size <= $1), ']') END
          FROM (SELECT line, sum(octet_length(line)) OVER (ROWS UNBOUNDED PRECEDING) AS size
                FROM (SELECT array_to_json(ARRAY[%s]::text[])::text FROM ONLY %s OFFSET 0) each_row(line)) sized $sql$,
          (SELECT string_agg(format('CASE num_nulls(%I) WHEN 0 THEN concat(%1$I) END', attname), ', ' ORDER BY attnum)
           FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attgenerated = ''),
          relation) INTO row_count, lines USING room;
        room := room - coalesce(octet_length(lines), 0);
      END IF;
      entries := entries || format('"%s": {"count": %s, "rows": %s}', relation::oid, row_count, coalesce(lines, 'null'));
    END LOOP;
  -- The target then compares the tables that are left.
  EXCEPTION WHEN OTHERS THEN NULL;
  END;
  PERFORM set_config('pgbraid.contents', '{' || array_to_string(entries, ',') || '}', true);
END $$;

-- The second trigger notes the role and its settings. It runs under the role's search_path, so it uses no operator and
-- no name without a schema.
CREATE FUNCTION pgbraid.ddl_note_caller() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
  PERFORM pg_catalog.set_config('pgbraid.caller', pg_catalog.json_build_object('role', CURRENT_USER, 'settings', (
    SELECT pg_catalog.json_object_agg(name, pg_catalog.current_setting(name)) FROM pg_catalog.unnest(
      '{search_path, TimeZone, DateStyle, IntervalStyle, standard_conforming_strings, array_nulls, xmloption, row_security,
        transform_null_equals, extra_float_digits, bytea_output, default_table_access_method,
        default_text_search_config}'::pg_catalog.text[]) name))::pg_catalog.text, true);
END $$;
