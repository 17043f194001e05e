-- The target's roles, as the connected one sees them.
SELECT me.rolname AS own, me.rolsuper AS is_superuser, me.rolsuper OR me.rolcreaterole AS may_create, has_options,
       (SELECT json_object_agg(r.rolname, json_build_object(
                 'powers', {powers}, 'has_our_privileges', pg_has_role(r.oid, me.oid, 'MEMBER'),
                 'is_grantable', me.rolsuper OR (me.rolcreaterole AND NOT has_options) OR pg_has_role(r.oid, 'USAGE WITH ADMIN OPTION')))
        FROM pg_roles r) AS roles
FROM pg_roles me, (SELECT current_setting('server_version_num')::int >= 160000) version(has_options)
WHERE me.rolname = current_user
