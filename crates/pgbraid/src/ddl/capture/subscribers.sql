-- Drops a publication that pgbraid has made, unless it belongs to another role than this session's or the installer.
CREATE FUNCTION pgbraid.ddl_drop_publication(publication text, label text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM pg_publication WHERE pubname = publication AND obj_description(oid, 'pg_publication') = label
               AND starts_with(label, {label}) AND (pg_has_role(session_user, pubowner, 'USAGE') OR pg_get_userbyid(pubowner) = current_user)) THEN
    EXECUTE format('DROP PUBLICATION %I', publication);
  END IF;
END $$;

-- Records that the subscription with this slot follows the schema. If it has its own publication, that is made to hold
-- all tables, which needs a superuser.
CREATE FUNCTION pgbraid.ddl_subscribe(slot text, publication text, label text) RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  registry jsonb;
BEGIN
  COMMENT ON SEQUENCE pgbraid.ddl_position IS 'Changed by every command that pgbraid has captured';
  registry := obj_description('pgbraid.ddl_key'::regclass, 'pg_class');
  EXECUTE format('COMMENT ON MATERIALIZED VIEW pgbraid.ddl_key IS %L',
                 jsonb_set(registry, '{slots}', ((registry -> 'slots') - slot) || to_jsonb(slot)));
  IF publication <> '' AND NOT EXISTS (SELECT FROM pg_publication WHERE pubname = publication AND puballtables) THEN
    PERFORM pgbraid.ddl_restore_updates(), pgbraid.ddl_drop_publication(publication, label);
    EXECUTE format('CREATE PUBLICATION %I FOR ALL TABLES %s; COMMENT ON PUBLICATION %1$I IS %3$L', publication,
                   CASE WHEN current_setting('server_version_num')::int >= 180000 THEN 'WITH (publish_generated_columns = stored)' END, label);
  END IF;
END $$;

-- Undoes that. With `uninstalls`, the last subscription also removes all that this script has made.
CREATE FUNCTION pgbraid.ddl_unsubscribe(slot text, publication text, label text, uninstalls bool) RETURNS void LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
DECLARE
  registry jsonb;
  command text;
BEGIN
  -- The comment takes a lock, so that two subscriptions do not change the list at once.
  COMMENT ON SEQUENCE pgbraid.ddl_position IS 'Changed by every command that pgbraid has captured';
  registry := obj_description('pgbraid.ddl_key'::regclass, 'pg_class');
  registry := jsonb_set(registry, '{slots}', (registry -> 'slots') - slot);
  EXECUTE format('COMMENT ON MATERIALIZED VIEW pgbraid.ddl_key IS %L', registry);
  PERFORM pgbraid.ddl_drop_publication(publication, label);
  IF NOT uninstalls OR EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database() AND registry -> 'slots' ? slot_name) THEN
    RETURN;
  END IF;
  FOR command IN
    SELECT format('DROP EVENT TRIGGER %I', evtname) FROM pg_event_trigger JOIN pg_proc p ON p.oid = evtfoid
    WHERE pronamespace = 'pgbraid'::regnamespace
  LOOP
    EXECUTE command;
  END LOOP;
  FOR command IN
    -- A table that is still published needs its identity.
    SELECT format('ALTER TABLE ONLY %s REPLICA IDENTITY DEFAULT', c.oid::regclass) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relreplident = 'f' AND to_regtype('pgbraid.keyless_' || c.oid) IS NOT NULL
      AND (nspname, relname) NOT IN (SELECT schemaname, tablename FROM pg_publication_tables)
    UNION ALL
    -- A subscription that goes on without the triggers puts its tables' identities back later.
    SELECT 'DROP TYPE ' || string_agg(oid::regtype::text, ', ') FROM pg_type
    WHERE typnamespace = 'pgbraid'::regnamespace AND typname ~ '^keyless_\d+$' AND typname NOT IN (
      SELECT 'keyless_' || prrelid FROM pg_publication_rel WHERE starts_with(obj_description(prpubid, 'pg_publication'), {label}))
    HAVING count(*) > 0
    UNION ALL
    -- The key goes with its function.
    SELECT format('DROP FUNCTION %s CASCADE', string_agg(oid::regprocedure::text, ', ')) FROM pg_proc
    WHERE pronamespace = 'pgbraid'::regnamespace AND starts_with(proname, 'ddl_')
  LOOP
    EXECUTE command;
  END LOOP;
  DROP SEQUENCE pgbraid.ddl_position;
  REVOKE USAGE ON SCHEMA pgbraid FROM PUBLIC;
  IF registry ->> 'owner' IS NULL AND NOT EXISTS (
       SELECT FROM pg_depend WHERE (refclassid, refobjid) = ('pg_namespace'::regclass, 'pgbraid'::regnamespace::oid)) THEN
    DROP SCHEMA pgbraid;
  ELSE
    EXECUTE format('ALTER SCHEMA pgbraid OWNER TO %I', coalesce((SELECT rolname FROM pg_roles WHERE rolname = registry ->> 'owner'), session_user));
  END IF;
END $$;
