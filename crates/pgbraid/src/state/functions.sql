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
DECLARE
  found_cheaply bigint := (SELECT exposure.fingerprint FROM pg_class c, LATERAL ({trusted_exposure}) exposure
                           WHERE c.oid = relation AND exposure.are_trusted);
BEGIN
  IF found_cheaply IS NOT NULL THEN
    RETURN found_cheaply;
  END IF;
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

-- pg_write_all_data may write to any table. The tables below decide what pgbraid runs, suggests, publishes and drops, so
-- writing to them needs an explicit grant. Storing SQL needs the TRIGGER privilege, whose holder could run code here anyway.
CREATE OR REPLACE FUNCTION pgbraid.refuse_writer() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT has_table_privilege(TG_RELID, 'TRIGGER') AND (TG_TABLE_NAME = 'schema_step' AND TG_OP <> 'DELETE' OR NOT EXISTS (
       SELECT FROM pg_class, aclexplode(relacl) WHERE oid = TG_RELID AND privilege_type = TG_OP AND grantee <> 0 AND pg_has_role(grantee, 'USAGE'))) THEN
    RAISE insufficient_privilege USING MESSAGE = format('only the owner of pgbraid.%I may write to it', TG_TABLE_NAME);
  END IF;
  RETURN NULL;
END $$;

-- A row filter is SQL too. If its writer may not store SQL, it becomes the filter that lets a merge overwrite no row.
CREATE OR REPLACE FUNCTION pgbraid.refuse_filter() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NEW.filter NOT IN ('true', coalesce(OLD.filter, 'true')) AND NOT has_table_privilege(TG_RELID, 'TRIGGER') THEN
    NEW.filter := 'false';
  END IF;
  RETURN NEW;
END $$;

-- Some columns quote row values. A role that was granted them, and may not read all rows of the subscribed tables, keeps
-- only the other columns. Row security would need no change to the grants, but it would make pg_dump fail.
CREATE OR REPLACE FUNCTION pgbraid.hide_values() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  reader record;
  middleman regrole;
BEGIN
  FOR reader IN
    SELECT c.oid::regclass AS relation, role, quoting, others, bool_or(is_whole) AS is_whole, bool_or(grantor <> c.relowner) AS is_indirect
    FROM (VALUES ('pgbraid.blocked'::regclass, 'error', 'subscription, lane, since, commit_lsn, relation, sqlstate'),
                 ('pgbraid.conflict', 'key, lost, kept',
                  'subscription, id, at, commit_lsn, relation, operation, resolution, lost_at, lost_node, kept_at, kept_node')
         ) state(oid, quoting, others) JOIN pg_class c ON c.oid = state.oid,
         LATERAL (SELECT c.relacl, true UNION ALL
                  SELECT attacl, false FROM pg_attribute WHERE attrelid = c.oid AND attname = ANY (string_to_array(quoting, ', '))
         ) acl(items, is_whole),
         aclexplode(items) granted LEFT JOIN pg_roles r ON r.oid = grantee, coalesce(r.rolname, 'public') role
    WHERE privilege_type = 'SELECT' AND grantee <> c.relowner AND NOT has_table_privilege(role, c.oid, 'TRIGGER')
      AND EXISTS (SELECT FROM pgbraid.member JOIN pg_class t ON t.oid = target
                  WHERE NOT has_table_privilege(role, t.oid, 'SELECT') OR t.relrowsecurity
                    AND (r.rolbypassrls OR pg_has_role(r.oid, t.relowner, 'USAGE') AND NOT t.relforcerowsecurity) IS NOT TRUE)
    GROUP BY 1, 2, 3, 4
  LOOP
    -- Two transactions cannot change the same privileges at once.
    LOCK pgbraid.version IN SHARE UPDATE EXCLUSIVE MODE;
    -- A grant that another role has made goes only with that role's grant option.
    FOR middleman IN SELECT DISTINCT grantor FROM pg_class c JOIN pg_attribute ON attrelid = c.oid, aclexplode(relacl || attacl)
                     WHERE reader.is_indirect AND c.oid = reader.relation AND grantor <> relowner LOOP
      EXECUTE format('REVOKE GRANT OPTION FOR SELECT ON %s FROM %s CASCADE', reader.relation, middleman);
    END LOOP;
    EXECUTE format(CASE WHEN reader.is_whole THEN 'REVOKE SELECT ON %1$s FROM %2$I CASCADE; GRANT SELECT (%4$s) ON %1$s TO %2$I'
                        ELSE 'REVOKE SELECT (%3$s) ON %1$s FROM %2$I CASCADE' END,
                   reader.relation, reader.role, reader.quoting, reader.others);
  END LOOP;
  RETURN NULL;
END $$;

DO $$
DECLARE
  name text;
  definition text;
  relation regclass;
BEGIN
  FOR name, definition, relation IN
    SELECT function, event || ' ON %2$s FOR EACH ' || level, c.oid
    FROM (VALUES ('refuse_writer', 'INSERT OR UPDATE OR DELETE', 'STATEMENT', '{version, subscription, member, shape, ddl, carried, schema_step, node, stamped, status}'),
                 ('refuse_filter', 'INSERT OR UPDATE', 'ROW', '{member}'),
                 -- The daemon stores its report every few seconds, so a new grant cannot show older values for long.
                 ('hide_values', 'INSERT', 'STATEMENT', '{blocked, conflict, status}')) wanted(function, event, level, tables)
    JOIN pg_class c ON relnamespace = 'pgbraid'::regnamespace AND relname = ANY (tables::name[])
  LOOP
    EXECUTE format('CREATE OR REPLACE TRIGGER %1$s BEFORE ' || definition || ' EXECUTE FUNCTION pgbraid.%1$s();
                    ALTER TABLE %2$s ENABLE ALWAYS TRIGGER %1$s', name, relation);
  END LOOP;
END $$;
