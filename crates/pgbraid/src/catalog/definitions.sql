-- A hash that changes when tables, columns, sequences or the publications in $1 change.
-- It is far cheaper than the checks that read these catalogs.
WITH relation AS MATERIALIZED (
    SELECT c.oid, n.nspname, c.relname, c.relreplident, c.relpersistence, CASE WHEN c.relkind = 'r' THEN c.relfilenode END
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p', 'S') AND c.relpersistence <> 't' AND n.nspname <> 'pgbraid'
), chosen AS (
    SELECT *, xmin AS version FROM pg_publication WHERE pubname = ANY ($1::name[])
)
SELECT coalesce(sum(hashtextextended(fact, 0)), 0)::text FROM (
    SELECT r::text FROM relation r
    UNION ALL SELECT (attrelid, attnum, attname, atttypid, atttypmod, attnotnull, atthasdef)::text FROM pg_attribute
              WHERE attrelid >= 16384 AND attnum > 0 AND attrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT s::text FROM pg_sequence s WHERE seqrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT e::text FROM pg_enum e
    UNION ALL SELECT (i.*, i.xmin)::text FROM pg_inherits i WHERE inhrelid IN (SELECT oid FROM relation)
    UNION ALL SELECT p::text FROM chosen p
    UNION ALL SELECT oid::text FROM pg_publication_rel WHERE prpubid IN (SELECT oid FROM chosen)
    UNION ALL SELECT oid::text FROM {schemas} s WHERE pnpubid IN (SELECT oid FROM chosen)
    UNION ALL SELECT oid::text FROM pg_subscription WHERE subenabled
) facts(fact)
