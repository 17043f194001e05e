-- Every role of the source, by name, and whether the copied schema names it. That schema is the whole database,
-- without the tables that are unrelated to those in $1.
WITH related(oid) AS ({related}), copied(oid) AS (
  SELECT oid FROM pg_class
  WHERE oid >= 16384 AND (oid IN (TABLE related) OR NOT (relkind = 'r' AND relpersistence = 'p'))
), mention(classid, objid, role, is_owner) AS (
  SELECT classid, objid, refobjid, deptype = 'o' FROM pg_shdepend
  WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND refclassid = 'pg_authid'::regclass AND deptype IN ('o', 'a', 'r')
  -- pg_shdepend has no rows for the bootstrap superuser, whose OID is 10.
  UNION ALL SELECT tableoid, oid, 10, true FROM pg_class WHERE oid >= 16384 AND relowner = 10 AND relkind IN ('r', 'p', 'v', 'm', 'S')
  UNION ALL SELECT tableoid, oid, 10, true FROM pg_proc WHERE oid >= 16384 AND proowner = 10
), named AS (
  SELECT role, bool_or(is_owner) AS is_owner FROM mention m, pg_identify_object(classid, objid, 0) object
  WHERE CASE classid
          WHEN 'pg_class'::regclass THEN objid IN (TABLE copied)
          WHEN 'pg_policy'::regclass THEN (SELECT polrelid FROM pg_policy WHERE oid = objid) IN (TABLE copied)
          ELSE classid <> ALL ('{pg_publication, pg_subscription, pg_largeobject, pg_extension}'::regclass[]) END
    AND coalesce(object.schema, object.identity) !~ '^(pgbraid$|pg_(toast_)?temp_)'
    AND NOT (is_owner AND (classid, objid) IN (SELECT classid, objid FROM pg_depend WHERE deptype = 'e'))
  GROUP BY role
), membership AS (
  SELECT member, pg_get_userbyid(roleid) AS name,
         json_build_object('admin', bool_or(admin_option),
                           'inherit', bool_or(coalesce((to_jsonb(m) ->> 'inherit_option')::bool, r.rolinherit)),
                           'set', bool_or(coalesce((to_jsonb(m) ->> 'set_option')::bool, true))) AS options
  FROM pg_auth_members m JOIN pg_roles r ON r.oid = member GROUP BY member, roleid
)
SELECT json_object_agg(rolname, json_build_object(
         'inherits', rolinherit, 'is_named', named.role IS NOT NULL, 'is_owner', coalesce(named.is_owner, false),
         'member_of', coalesce(groups.list, '{}'), 'powers', {powers}))
FROM pg_roles r
LEFT JOIN named ON named.role = r.oid
LEFT JOIN (SELECT member, json_object_agg(name, options) AS list FROM membership GROUP BY member) groups ON groups.member = r.oid
