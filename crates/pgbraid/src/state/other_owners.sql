-- The roles that own the schema pgbraid, or a table or function in it, and lack this role's privileges.
SELECT DISTINCT owner::regrole::text
FROM pg_namespace n, LATERAL (
  SELECT nspowner
  UNION ALL
  SELECT CASE classid WHEN 'pg_class'::regclass THEN (SELECT relowner FROM pg_class WHERE oid = objid)
                      WHEN 'pg_proc'::regclass THEN (SELECT proowner FROM pg_proc WHERE oid = objid) END
  FROM pg_depend WHERE (refclassid, refobjid) = ('pg_namespace'::regclass, n.oid)
) owners(owner)
WHERE nspname = 'pgbraid' AND NOT pg_has_role(owner, current_user, 'MEMBER')
