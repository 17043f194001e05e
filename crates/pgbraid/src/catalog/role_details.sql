-- Every role by its name, with what `pgbraid clone` copies beyond its memberships.
WITH here AS (SELECT oid FROM pg_database WHERE datname = current_database()), users(oid) AS (
    SELECT refobjid FROM pg_shdepend, here
    WHERE (classid, objid) = ('pg_database'::regclass, here.oid) OR (dbid, classid) = (here.oid, 'pg_largeobject'::regclass)
    UNION SELECT setrole FROM pg_db_role_setting, here WHERE setdatabase = here.oid
    UNION SELECT usesysid FROM pg_stat_activity, here WHERE datid = here.oid AND usename <> session_user
    UNION SELECT member FROM pg_auth_members, here WHERE roleid IN ('pg_read_all_data'::regrole, 'pg_write_all_data'::regrole)
                                                     AND has_database_privilege(member, here.oid, 'CONNECT')
)
SELECT json_object_agg(rolname, json_build_object(
         'attributes', array_remove(ARRAY[CASE WHEN rolcanlogin THEN 'LOGIN' END, CASE WHEN rolcreatedb THEN 'CREATEDB' END,
                                          CASE WHEN rolsuper THEN 'SUPERUSER' END, CASE WHEN rolcreaterole THEN 'CREATEROLE' END,
                                          CASE WHEN rolreplication THEN 'REPLICATION' END, CASE WHEN rolbypassrls THEN 'BYPASSRLS' END], NULL),
         'connection_limit', rolconnlimit, 'valid_until', rolvaliduntil::text, 'password', {password},
         'comment', shobj_description(r.oid, 'pg_authid'), 'settings', coalesce(rolconfig, '{}'), 'is_user', (r.oid IN (TABLE users)) IS TRUE,
         'owns_large_objects', r.oid IN (SELECT DISTINCT lomowner FROM pg_largeobject_metadata)))
FROM pg_roles r
