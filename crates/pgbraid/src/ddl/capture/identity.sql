-- A published table with no replica identity refuses UPDATE and DELETE. So each of these tables has REPLICA IDENTITY
-- FULL for as long as it has no primary key. An empty type marks the tables where that was not the user's choice.
-- Returns each table that it has changed, with the change.
CREATE FUNCTION pgbraid.ddl_keep_identity(tables oid[], command text) RETURNS json[] LANGUAGE plpgsql AS $$
DECLARE
  it record;
  wanted text;
  changes json[] := '{}';
BEGIN
  FOR it IN
    SELECT c.oid::regclass AS name, ARRAY[(SELECT nspname FROM pg_namespace WHERE oid = relnamespace), relname] AS parts,
           relreplident AS identity, marker, to_regtype(marker) IS NOT NULL AS is_marked,
           coalesce(has_key, false) AS has_key, coalesce(CASE relreplident WHEN 'd' THEN has_key WHEN 'i' THEN has_index END, false) AS has_identity
    FROM pg_class c, format('pgbraid.keyless_%s', c.oid) marker,
         LATERAL (SELECT bool_or(indisprimary), bool_or(indisreplident) FROM pg_index
                  WHERE indrelid = c.oid AND indimmediate AND indisvalid
                    -- Before version 18 a generated column is not sent.
                    AND NOT (indisprimary AND current_setting('server_version_num')::int < 180000 AND EXISTS (
                      SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (indkey[0:indnkeyatts - 1]) AND attgenerated <> ''))) indexes(has_key, has_index)
    WHERE c.oid = ANY (tables) AND c.oid >= 16384 AND relkind = 'r' AND relpersistence = 'p'
  LOOP
    IF it.identity <> 'f' AND NOT it.has_identity THEN
      wanted := 'FULL';
      IF NOT it.is_marked AND it.identity <> 'n' THEN
        EXECUTE format('CREATE TYPE %s AS ENUM ()', it.marker);
      END IF;
    ELSIF NOT it.is_marked THEN
      CONTINUE;
    ELSIF it.identity <> 'f' OR command ~* 'replica\s+identity\s+full' THEN
      wanted := 'CHOSEN';
      EXECUTE format('DROP TYPE %s', it.marker);
    ELSIF it.has_key THEN
      wanted := 'DEFAULT';
      EXECUTE format('DROP TYPE %s', it.marker);
    ELSE
      CONTINUE;
    END IF;
    changes := changes || json_build_array(it.parts, wanted);
    IF wanted <> 'CHOSEN' THEN
      EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', it.name, wanted);
    END IF;
  END LOOP;
  RETURN changes;
END $$;

-- Does that for the tables that no trigger has seen.
CREATE FUNCTION pgbraid.ddl_restore_updates() RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
BEGIN
  PERFORM pgbraid.ddl_keep_identity(ARRAY(
    SELECT oid FROM pg_class c WHERE oid >= 16384 AND relkind = 'r' AND relreplident <> 'f' AND (NOT EXISTS (
      SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate AND indisvalid
        AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
      OR oid IN (SELECT attrelid FROM pg_attribute WHERE attrelid >= 16384 AND attgenerated <> ''))), ''::text);
END $$;
