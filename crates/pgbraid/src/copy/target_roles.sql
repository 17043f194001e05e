-- The target's roles, as the connected one sees them.
WITH powerful AS MATERIALIZED (
  SELECT oid FROM pg_roles
  WHERE rolsuper OR rolcreaterole OR rolreplication
     OR rolname IN (current_user, 'pg_execute_server_program', 'pg_read_server_files', 'pg_write_server_files')
)
SELECT me.rolname AS own, me.rolsuper AS is_superuser, me.rolsuper OR me.rolcreaterole AS may_create, has_options,
       (SELECT json_object_agg(r.rolname, json_build_object(
                 'is_powerful', EXISTS (SELECT FROM powerful WHERE pg_has_role(r.oid, powerful.oid, 'MEMBER')),
                 'is_grantable', me.rolsuper OR (me.rolcreaterole AND NOT has_options) OR pg_has_role(r.oid, 'USAGE WITH ADMIN OPTION')))
        FROM pg_roles r) AS roles
FROM pg_roles me, (SELECT current_setting('server_version_num')::int >= 160000) version(has_options)
WHERE me.rolname = current_user
