-- The tables that could be published, and whether publication $1 holds each. $2 is the search path, and $3 their persistence.
SELECT c.oid::int8, json_build_object('schema', n.nspname, 'table', c.relname) AS name,
       (SELECT json_agg(json_build_object(
                   'name', json_build_object('schema', an.nspname, 'table', a.relname),
                   'on_search_path', an.nspname IS NOT DISTINCT FROM (
                       SELECT s.nspname FROM pg_class same JOIN pg_namespace s ON s.oid = same.relnamespace
                       WHERE same.relname = a.relname AND s.nspname = ANY ($2::name[])
                       ORDER BY array_position($2::name[], s.nspname) LIMIT 1)))
        FROM pg_class a JOIN pg_namespace an ON an.oid = a.relnamespace
        WHERE a.oid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid)))) AS aliases,
       -- Before version 18 a generated column is not sent, so a key that has one cannot identify rows.
       {has_identity_index} AND NOT (c.relreplident = 'd' AND current_setting('server_version_num')::int < 180000 AND EXISTS (
           SELECT FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey[0:indnkeyatts - 1])
           WHERE indrelid = c.oid AND indisprimary AND attgenerated <> '')) AS has_identity,
       c.relreplident = 'f' AS is_full,
       EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped)
           AS has_virtual_column,
       EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
               WHERE r.prrelid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid)))
                 AND p.pubname = $1) AS is_published
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid >= 16384 AND c.relkind = 'r' AND c.relpersistence = $3::"char"
  AND n.nspname NOT IN ('pgbraid', 'information_schema')
  AND NOT EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass AND d.objid = c.oid
                  AND d.deptype = 'e')
ORDER BY c.oid
