-- The indexes of table $2 that subscription $1 can drop and create again with nothing lost and nobody affected.
SELECT i.indexrelid::regclass::text AS name,
       CASE WHEN k.oid IS NULL THEN format('DROP INDEX %s', i.indexrelid::regclass)
            ELSE format('ALTER TABLE ONLY %s DROP CONSTRAINT %I', t.oid::regclass, k.conname) END AS removal,
       CASE WHEN k.oid IS NULL THEN pg_get_indexdef(i.indexrelid)
            ELSE format('ALTER TABLE ONLY %s ADD CONSTRAINT %I %s', t.oid::regclass, k.conname, pg_get_constraintdef(k.oid))
       END AS creation
FROM pg_class t
JOIN pg_namespace n ON n.oid = t.relnamespace
JOIN pg_index i ON i.indrelid = t.oid
JOIN pg_class x ON x.oid = i.indexrelid
LEFT JOIN pg_constraint k ON k.conrelid = t.oid AND k.conindid = x.oid AND k.contype IN ('p', 'u')
WHERE t.oid = $2::oid AND t.relkind = 'r' AND NOT t.relhassubclass
  AND pg_has_role(t.relowner, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE')
  -- An expression or predicate could run code, whose result may depend on the role that builds the index.
  AND i.indexprs IS NULL AND i.indpred IS NULL
  AND i.indisvalid AND i.indimmediate AND NOT (i.indisexclusion OR i.indisreplident OR i.indisclustered OR x.relispartition)
  -- If the target publishes the table, updates on it fail while it has no replica identity.
  AND NOT (i.indisprimary AND t.relreplident = 'd' AND EXISTS (SELECT FROM pg_publication WHERE pubupdate OR pubdelete))
  -- An index of another kind, such as a vector index, may come out differently when it is built from existing rows.
  AND x.relam IN (SELECT oid FROM pg_am WHERE amname IN ('btree', 'hash', 'gin', 'gist'))
  AND x.reltablespace = 0 AND (k.oid IS NULL OR x.reloptions IS NULL)
  AND obj_description(x.oid, 'pg_class') IS NULL AND obj_description(k.oid, 'pg_constraint') IS NULL
  -- Nothing may depend on the index: no foreign key, no view that groups by the key, and no extension.
  AND NOT EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_class'::regclass AND refobjid = x.oid)
  AND NOT EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_constraint'::regclass AND refobjid = k.oid AND deptype <> 'i')
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid IN (t.oid, x.oid) AND deptype IN ('e', 'x'))
  -- No other subscription may write to the table, and no event trigger may see the DDL.
  AND NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = t.oid)
  AND NOT EXISTS (SELECT FROM pgbraid.member WHERE subscription <> $1 AND (schema_name, table_name) = (n.nspname, t.relname))
  AND NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtenabled <> 'D')
