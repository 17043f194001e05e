-- The column $2 of the stamped table in $1. A rewrite that clears attmissingval updates both the column's row in
-- pg_attribute and the primary key's row in pg_class, so it is no later than the older of the two.
WITH RECURSIVE {tree}, leaf AS (
    SELECT array_to_string(attmissingval, '') AS missing,
           pg_xact_commit_timestamp(a.xmin) AS column_at, pg_xact_commit_timestamp(k.xmin) AS key_at
    FROM tree JOIN pg_attribute a ON (attrelid, attname) = (tree.oid, $2::name)
    JOIN pg_index ON indrelid = tree.oid AND indisprimary JOIN pg_class k ON k.oid = indexrelid AND k.relkind = 'i')
SELECT ARRAY[nspname, relname] AS table, (SELECT min(missing) FROM leaf) AS missing,
       (SELECT max(least(column_at, key_at)) FROM leaf WHERE column_at IS NOT NULL AND key_at IS NOT NULL) AS rewritten_by,
       ARRAY(SELECT attname FROM unnest(s.key) WITH ORDINALITY k(number, place)
             JOIN pg_attribute ON (attrelid, attnum) = (c.oid, number) ORDER BY place) AS key
FROM pgbraid.stamped s JOIN pg_class c ON c.oid = relation::oid JOIN pg_namespace n ON n.oid = relnamespace
WHERE c.oid = ANY ($1::oid[])
