-- Gives this session two temporary functions for the role with the OID {owner}, unless it has them.
--
--   pg_temp.pgbraid_as_{owner}(command, arguments, returns_rows)   runs a command as that role
--   pg_temp.pgbraid_settle_{owner}()                               fires the deferred triggers as that role
--
-- The command runs in a SECURITY DEFINER function that the role owns, where RESET ROLE is refused. The outer function
-- undoes or refuses what the role's code could still leave in the session: a setting, a statement or a cursor.
DO $create$
DECLARE
  owner regrole := {owner}::oid;
  inner_name text := 'pg_temp.pgbraid_' || replace(gen_random_uuid()::text, '-', '');
  inner_oid regprocedure;
  grantee text;
BEGIN
  IF EXISTS (SELECT FROM pg_proc WHERE oid = to_regprocedure('pg_temp.pgbraid_as_{owner}(text, text[], bool)')
                                   AND pg_get_userbyid(proowner) = current_user) THEN
    RETURN;
  END IF;
  EXECUTE format($sql$
    CREATE FUNCTION %s(text, bool) RETURNS SETOF text[] LANGUAGE plpgsql SECURITY DEFINER AS $body$
    BEGIN
      IF $2 THEN RETURN QUERY EXECUTE $1; ELSE EXECUTE $1; END IF;
    END $body$ $sql$, inner_name);
  inner_oid := inner_name || '(text, bool)';
  -- Neither PUBLIC nor a default privilege may let another owner's code call it.
  FOR grantee IN SELECT 'PUBLIC' UNION SELECT a.grantee::regrole::text FROM pg_proc, aclexplode(proacl) a
                 WHERE oid = inner_oid AND a.grantee NOT IN (0, proowner) LOOP
    EXECUTE format('REVOKE ALL ON FUNCTION %s(text, bool) FROM %s', inner_name, grantee);
  END LOOP;
  EXECUTE format('ALTER FUNCTION %s(text, bool) OWNER TO %s', inner_name, owner);

  EXECUTE format($sql$
    CREATE FUNCTION pg_temp.pgbraid_as_{owner}(command text, arguments text[], returns_rows bool)
    RETURNS SETOF text[] LANGUAGE plpgsql AS $body$
    DECLARE
      names text[] := '{settings}';
      settings text[] := ARRAY(SELECT current_setting(name, true) FROM unnest(names) name);
    BEGIN
      IF pg_get_functiondef(%2$s) IS DISTINCT FROM %3$L THEN
        RAISE insufficient_privilege USING MESSAGE = 'the table''s owner has dropped or altered a function of pgbraid''s';
      END IF;
      IF cardinality(arguments) > 0 THEN
        command := command || '(' || array_to_string(ARRAY(SELECT quote_nullable(it) FROM unnest(arguments) it), ', ') || ')';
      END IF;
      RETURN QUERY SELECT * FROM %1$s(command, returns_rows);
      -- Until search_path is restored, any name without a schema may resolve to an object of the owner's.
      PERFORM pg_catalog.set_config('search_path'::pg_catalog.text, settings[1], false);
      PERFORM set_config(name, setting, false) FROM unnest(names, settings) before(name, setting)
      WHERE current_setting(name, true) <> setting;
      IF pg_get_functiondef(%2$s) IS DISTINCT FROM %3$L
         OR EXISTS (SELECT FROM pg_prepared_statement() WHERE from_sql) OR EXISTS (SELECT FROM pg_cursor() WHERE is_holdable) THEN
        RAISE insufficient_privilege USING
          MESSAGE = 'code of the table''s owner has left a prepared statement, a cursor WITH HOLD or an altered function in pgbraid''s session';
      END IF;
    END $body$ $sql$, inner_name, inner_oid::oid, pg_get_functiondef(inner_oid));

  -- A deferred trigger that is left for COMMIT would run as the session's role. A trigger can defer another one, but
  -- only by writing. So repeat until a subtransaction has not written: it then holds no lock on an XID of its own.
  CREATE FUNCTION pg_temp.pgbraid_settle_{owner}() RETURNS void LANGUAGE plpgsql AS $body$
  DECLARE
    ids_before bigint;
  BEGIN
    PERFORM pg_current_xact_id();
    ids_before := (SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'transactionid');
    FOR round IN 1..100 LOOP
      BEGIN
        PERFORM pg_temp.pgbraid_as_{owner}('SET CONSTRAINTS ALL IMMEDIATE'::text, NULL::text[], false);
        IF ids_before = (SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'transactionid') THEN
          SET CONSTRAINTS ALL DEFERRED;
          RETURN;
        END IF;
      EXCEPTION WHEN SQLSTATE 'PB000' THEN RAISE;
      END;
    END LOOP;
    RAISE insufficient_privilege USING MESSAGE = 'the deferred triggers of the table''s owner keep deferring others';
  END $body$;
END $create$
