-- The target's tables that also get rows from somewhere other than their own source table in subscription $1.
WITH feeder(oid, is_other) AS MATERIALIZED (
    SELECT coalesce(target, to_regclass(format('%I.%I', schema_name, table_name)))::oid, subscription <> $1 FROM pgbraid.member
    UNION
    SELECT srrelid, true FROM pg_subscription_rel
)
SELECT oid::int8 FROM feeder WHERE is_other AND oid IS NOT NULL
UNION
-- A partition and one of its ancestors, where each is replicated to separately.
SELECT unnest(ARRAY[c.oid, relid::oid])::int8
FROM feeder JOIN pg_class c USING (oid), pg_partition_ancestors(c.oid)
WHERE c.relispartition AND relid <> c.oid AND relid IN (SELECT oid FROM feeder)
