-- Takes back what default privileges have granted on the schema pgbraid and on the objects in it.
-- Unless {all} is true, it looks only at what this transaction has created.
DO $$
DECLARE
  command text;
BEGIN
  FOR command IN
    WITH object(kind, name, default_kind, owner, acl, xmin) AS (
      SELECT 'SCHEMA', 'pgbraid', 'n', nspowner, nspacl, xmin FROM pg_namespace WHERE nspname = 'pgbraid'
      UNION ALL
      SELECT CASE relkind WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END, oid::regclass::text, relkind::text, relowner, relacl, xmin
      FROM pg_class WHERE relnamespace = 'pgbraid'::regnamespace AND relkind IN ('r', 'S')
      UNION ALL
      SELECT 'FUNCTION', oid::regprocedure::text, 'f', proowner, proacl, xmin FROM pg_proc WHERE pronamespace = 'pgbraid'::regnamespace)
    SELECT DISTINCT format('REVOKE %s ON %s %s FROM %s CASCADE', held.privilege_type, kind, name,
                           CASE held.grantee WHEN 0 THEN 'PUBLIC' ELSE held.grantee::regrole::text END)
    FROM object, aclexplode(acl) held, pg_default_acl d, aclexplode(d.defaclacl) given
    WHERE ({all} OR object.xmin = pg_current_xact_id()::xid) AND pg_has_role(owner, 'USAGE')
      AND (d.defaclrole, d.defaclobjtype::text) = (owner, default_kind) AND d.defaclnamespace IN (0, 'pgbraid'::regnamespace)
      AND (given.grantee, given.privilege_type) = (held.grantee, held.privilege_type) AND held.grantee <> owner
      -- The application calls a group's functions through its triggers, and a fence reads its gate for anyone.
      AND NOT (held.grantee = 0 AND (kind = 'FUNCTION' OR held.privilege_type = 'SELECT' AND name LIKE 'pgbraid.gate\_%'))
  LOOP
    EXECUTE command;
  END LOOP;
END $$
