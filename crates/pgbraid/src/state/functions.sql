-- The functions and triggers of the state. This file runs after the tables are created, and after each migration.
CREATE OR REPLACE FUNCTION pgbraid.miscount(found_rows bigint, wanted_rows bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  RAISE 'pgbraid found % rows where it expected %', found_rows, wanted_rows USING ERRCODE = 'PB001';
END $$;

CREATE OR REPLACE FUNCTION pgbraid.record(pg_lsn, text, text, text, text) RETURNS void LANGUAGE sql AS $$
  INSERT INTO pgbraid.conflict (subscription, commit_lsn, relation, operation, resolution, key)
  VALUES (pg_catalog.current_setting('pgbraid.subscription'), $1, $2, $3, $4, pg_catalog.left($5, 500))
$$;

CREATE OR REPLACE FUNCTION pgbraid.refuse_value(column_name text, column_type text, value text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  RAISE 'column % has the type %, which would round or cut the value %', column_name, column_type, value USING ERRCODE = 'PB004';
END $$;

-- The function is volatile so that it reads the current catalogs, and not those from before a wait for a lock.
CREATE OR REPLACE FUNCTION pgbraid.fingerprint(relation oid) RETURNS bigint VOLATILE LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN (SELECT exposure.fingerprint FROM pg_class c, LATERAL ({exposure}) exposure WHERE c.oid = relation);
END $$;

-- The function is declared immutable so that the planner evaluates it. A cached plan then pays nothing for the check,
-- and any change to one of the tables makes the server plan, and so check, again under the statement's own lock.
CREATE OR REPLACE FUNCTION pgbraid.require_unchanged(fingerprint bigint, VARIADIC tables regclass[]) RETURNS boolean
IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
  IF pgbraid.fingerprint(tables[1]) IS DISTINCT FROM fingerprint THEN
    RAISE 'the table was altered after pgbraid had read its definition' USING ERRCODE = 'PB003';
  END IF;
  RETURN true;
END $$;

-- pg_write_all_data may write to any table. The tables below decide what pgbraid runs, publishes and drops, so writing
-- to them needs an explicit grant. Storing SQL needs the TRIGGER privilege, whose holder could run code here anyway.
CREATE OR REPLACE FUNCTION pgbraid.refuse_writer() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT has_table_privilege(TG_RELID, 'TRIGGER') AND (TG_TABLE_NAME = 'schema_step' AND TG_OP <> 'DELETE' OR NOT EXISTS (
       SELECT FROM pg_class, aclexplode(relacl) WHERE oid = TG_RELID AND privilege_type = TG_OP AND grantee <> 0 AND pg_has_role(grantee, 'USAGE'))) THEN
    RAISE insufficient_privilege USING MESSAGE = format('only the owner of pgbraid.%I may write to it', TG_TABLE_NAME);
  END IF;
  RETURN NULL;
END $$;

DO $$
DECLARE
  name regclass;
BEGIN
  FOR name IN SELECT oid FROM pg_class WHERE relnamespace = 'pgbraid'::regnamespace
              AND relname IN ('version', 'subscription', 'member', 'schema_step', 'node', 'stamped') LOOP
    EXECUTE format('CREATE OR REPLACE TRIGGER refuse_writer BEFORE INSERT OR UPDATE OR DELETE ON %1$s
                    EXECUTE FUNCTION pgbraid.refuse_writer(); ALTER TABLE %1$s ENABLE ALWAYS TRIGGER refuse_writer', name);
  END LOOP;
END $$;
