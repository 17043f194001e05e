-- What pgbraid run --follow-schema needs on the source. Run it in one transaction, as a superuser or as the provider's
-- admin role. pgbraid drop removes it again.
SET LOCAL search_path = pg_catalog, pg_temp;
SET LOCAL standard_conforming_strings = on;
CREATE SCHEMA IF NOT EXISTS pgbraid;

-- A materialized view has privileges, and no publication or dump has its row. Refreshing it keeps the key.
CREATE FUNCTION pgbraid.ddl_kept_key(OUT inner_key bytea, OUT outer_key bytea) LANGUAGE plpgsql AS $$
BEGIN
  BEGIN
    SELECT * INTO inner_key, outer_key FROM pgbraid.ddl_key;
  EXCEPTION WHEN undefined_table OR object_not_in_prerequisite_state THEN NULL;
  END;
  inner_key := coalesce(inner_key, sha256(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())));
  outer_key := coalesce(outer_key, sha256(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())));
END $$;
CREATE MATERIALIZED VIEW pgbraid.ddl_key AS SELECT * FROM pgbraid.ddl_kept_key();
-- Every command that changes the schema changes this value, even before it commits.
CREATE SEQUENCE pgbraid.ddl_position;

-- The schema's owner could replace the objects that the functions below use, so it has to be their owner. The key's
-- comment has the earlier owner, and the slots of the subscriptions that follow the schema.
DO $$
DECLARE
  owner regrole := (SELECT nspowner FROM pg_namespace WHERE nspname = 'pgbraid');
BEGIN
  ALTER SCHEMA pgbraid OWNER TO CURRENT_USER;
  EXECUTE format('GRANT USAGE, CREATE ON SCHEMA pgbraid TO %s WITH GRANT OPTION', owner);
  EXECUTE format('COMMENT ON MATERIALIZED VIEW pgbraid.ddl_key IS %L',
                 jsonb_build_object('owner', nullif(pg_get_userbyid(owner), current_user), 'slots', '[]'::jsonb));
  -- The triggers cannot catch an error of this call, so it fails here if it is not allowed.
  PERFORM pg_logical_emit_message(true, 'pgbraid ddl', '');
END $$;

CREATE FUNCTION pgbraid.ddl_seal(body bytea) RETURNS bytea LANGUAGE sql STABLE
RETURN (SELECT sha256(outer_key || sha256(inner_key || body)) FROM pgbraid.ddl_key);

{parts}

-- Neither PUBLIC nor a default privilege may give access to the key or to the functions.
DO $$
DECLARE
  command text;
BEGIN
  FOR command IN
    SELECT format('REVOKE ALL ON %s FROM %s', object, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
    FROM (SELECT 'FUNCTION ' || oid::regprocedure, coalesce(proacl, acldefault('f', proowner)), proowner FROM pg_proc
          WHERE pronamespace = 'pgbraid'::regnamespace AND starts_with(proname, 'ddl_')
          UNION ALL
          SELECT oid::regclass::text, relacl, relowner FROM pg_class
          WHERE relnamespace = 'pgbraid'::regnamespace AND starts_with(relname, 'ddl_')) ours(object, acl, owner), aclexplode(acl)
    WHERE grantee <> owner
  LOOP
    EXECUTE command;
  END LOOP;
  -- PG_CONTEXT is translated. A role that may not change the language has to have an English server.
  BEGIN
    ALTER FUNCTION pgbraid.ddl_send() SET lc_messages = 'C';
  EXCEPTION WHEN insufficient_privilege THEN NULL;
  END;
END $$;
-- pg_dump reads the sequence, whoever runs it.
GRANT USAGE ON SCHEMA pgbraid TO PUBLIC;
GRANT SELECT ON pgbraid.ddl_position TO PUBLIC;
