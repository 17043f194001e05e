-- What the publications in $2 send of each table in $1, as the stream would describe it.
-- A table that they do not list by name is sent whole. $3 says whether stored generated columns
-- are sent even if no publication exists yet.
WITH chosen AS (
    SELECT oid, puballtables, pubviaroot, to_jsonb(p) ->> 'pubgencols' = 's' AS generated,
           pubinsert, pubupdate, pubdelete, pubupdate OR pubdelete AS finds_rows
    FROM pg_publication p WHERE pubname = ANY ($2::name[])
)
SELECT json_build_object(
           'oid', c.oid::int8,
           'name', json_build_object('schema', n.nspname, 'table', c.relname),
           'identity', CASE c.relreplident WHEN 'f' THEN 'Full' ELSE 'Key' END,
           'columns', columns.described) AS relation,
       columns.types, columns.bases, offer.filter, offer.sends_inserts, offer.sends_updates, offer.finds_rows,
       offer.sends_every_write, offer.sends_every_delete,
       offer.lists > 1 AS lists_differ,
       offer.finds_rows AND c.relreplident <> 'f' AND NOT identity.names <@ columns.names AS key_is_unsent,
       ARRAY(SELECT leaf.oid::regclass::text
             FROM pg_partition_tree(CASE WHEN c.relkind = 'p' AND offer.finds_rows THEN c.oid END) tree
             JOIN pg_class leaf ON leaf.oid = tree.relid WHERE {has_other_identity}) AS odd_partitions
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
CROSS JOIN LATERAL (
    SELECT ARRAY(SELECT a.attname
                 FROM pg_index i JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1])
                 WHERE i.indrelid = c.oid AND i.indimmediate
                   AND {is_identity_index}) AS names
) identity
CROSS JOIN LATERAL (
    -- One publication without a row filter cancels those of the others.
    SELECT CASE WHEN bool_and(o.filter IS NOT NULL) THEN string_agg('(' || o.filter || ')', ' OR ') END AS filter,
           count(DISTINCT o.attnums) AS lists, min(o.attnums) AS attnums, coalesce(bool_or(o.finds_rows), true) AS finds_rows,
           coalesce(bool_or(o.pubinsert), true) AS sends_inserts, coalesce(bool_or(o.pubupdate), true) AS sends_updates,
         -- Each kind of change has the row filters of those publications that send it.
         coalesce((bool_or(o.pubinsert AND o.filter IS NULL) OR array_agg(o.filter) FILTER (WHERE o.pubinsert) @> array_agg(o.filter))
              AND (bool_or(o.pubupdate AND o.filter IS NULL) OR array_agg(o.filter) FILTER (WHERE o.pubupdate) @> array_agg(o.filter)),
                  count(*) = 0) AS sends_every_write,
         coalesce(bool_or(o.pubdelete AND o.filter IS NULL) OR array_agg(o.filter) FILTER (WHERE o.pubdelete) @> array_agg(o.filter),
                  count(*) = 0) AS sends_every_delete
    FROM (
        SELECT p.pubinsert, p.pubupdate, p.pubdelete, p.finds_rows,
               CASE WHEN NOT wholesale.covers THEN pg_get_expr({filter}, c.oid) END AS filter,
               ARRAY(SELECT a.attnum FROM pg_attribute a
                     WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
                       AND coalesce(a.attnum = ANY ({list}), a.attgenerated = '' OR (a.attgenerated = 's' AND p.generated))
                     ORDER BY 1) AS attnums
        FROM chosen p
        LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = c.oid
        CROSS JOIN LATERAL (
            SELECT p.puballtables
                OR EXISTS (SELECT FROM {schemas} s WHERE s.pnpubid = p.oid AND s.pnnspid = c.relnamespace) AS covers
        ) wholesale
        WHERE (p.pubviaroot OR c.relkind = 'r')
          AND (r.oid IS NOT NULL OR wholesale.covers
               OR EXISTS (SELECT FROM pg_partition_ancestors(c.oid) up JOIN pg_class parent ON parent.oid = up.relid
                          WHERE EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = parent.oid)
                             OR EXISTS (SELECT FROM {schemas} s WHERE s.pnpubid = p.oid AND s.pnnspid = parent.relnamespace)))
    ) o
) offer
CROSS JOIN LATERAL (
    SELECT coalesce(json_agg(json_build_object(
                        'name', a.attname, 'key', c.relreplident = 'f' OR a.attname = ANY (identity.names),
                        'type_oid', a.atttypid::int8, 'typmod', a.atttypmod) ORDER BY a.attnum), '[]') AS described,
           coalesce(array_agg(a.attname), '{}') AS names,
           coalesce(array_agg(format_type(a.atttypid, a.atttypmod) ORDER BY a.attnum), '{}') AS types,
           coalesce(json_agg(ARRAY[t.oid::int8, t.typbasetype::int8]) FILTER (WHERE t.typtype = 'd'), '[]') AS bases
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
      AND coalesce(a.attnum = ANY (offer.attnums), a.attgenerated = '' OR (a.attgenerated = 's' AND $3::bool))
) columns
WHERE c.oid = ANY ($1::oid[])
ORDER BY c.oid
