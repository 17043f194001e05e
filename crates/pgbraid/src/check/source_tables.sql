-- What the role may do with each table or partition that holds rows of the tables in $1.
-- It locks only those that the role cannot read. A table that is dropped meanwhile counts as readable.
WITH RECURSIVE tree(root, oid) AS (
    SELECT oid, oid FROM unnest($1::oid[]) oid
    UNION ALL
    SELECT t.root, c.oid FROM tree t JOIN pg_inherits i ON i.inhparent = t.oid
    JOIN pg_class c ON c.oid = i.inhrelid AND c.relispartition
), leaf AS MATERIALIZED (
    SELECT t.root::int8, c.oid::int8, json_build_object('schema', n.nspname, 'table', c.relname) AS name,
           has_schema_privilege(n.oid, 'USAGE') IS NOT FALSE AS may_reach,
           CASE WHEN has_table_privilege(c.oid, 'SELECT') THEN '{}' ELSE ARRAY(
               SELECT attname FROM pg_attribute
               WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
                 AND NOT has_column_privilege(c.oid, attnum, 'SELECT')) END AS hidden_columns,
           row_security_active(c.oid) AS has_row_security,
           pg_has_role(c.relowner, 'USAGE') AS is_owned,
           EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname NOT LIKE 'pgbraid\_fence\_%') AS has_triggers,
           c.relreplident = 'f' OR EXISTS (
               SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indimmediate AND i.indisvalid
                 AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END) AS has_identity
    FROM tree t JOIN pg_class c ON c.oid = t.oid JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind = 'r' AND c.relpersistence = 'p'
)
SELECT *, CASE WHEN may_reach AND hidden_columns = '{}' AND NOT has_row_security THEN false
               ELSE coalesce(pg_relation_size(oid::oid) > 0, false) END AS withholds_rows
FROM leaf ORDER BY oid
