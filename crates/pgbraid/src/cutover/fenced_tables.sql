-- Every table through which a statement can change rows of the tables in $1.
-- A statement trigger fires only on the table that the statement names, which may be an ancestor or a partition.
WITH RECURSIVE {tree}, down(oid) AS (
    SELECT oid FROM tree JOIN pg_class USING (oid) WHERE relkind <> 'f'
), up(oid) AS (
    SELECT oid FROM down
    UNION
    SELECT i.inhparent FROM up JOIN pg_inherits i ON i.inhrelid = up.oid
)
SELECT c.oid::int8, json_build_object('schema', n.nspname, 'table', c.relname) AS name,
       c.relkind = 'f' AS is_foreign, c.relkind = 'p' AS is_partitioned, c.oid IN (SELECT oid FROM down) AS is_published,
       pg_has_role(c.relowner, 'USAGE') AS is_owned, has_schema_privilege(n.oid, 'USAGE') AS may_reach,
       ARRAY(SELECT attname FROM pg_attribute
             WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '') AS columns
FROM up JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
ORDER BY c.oid
