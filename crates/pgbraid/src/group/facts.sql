-- What a group needs to know about each table in $1.
SELECT c.oid::int8, json_build_object('schema', n.nspname, 'table', c.relname) AS name, c.relkind = 'p' AS is_partitioned,
       family.is_owned, family.has_pages, family.lack_full, family.takes_full, generated.has_virtual,
       CASE WHEN generated.has_stored THEN ARRAY(
           SELECT pubname FROM pg_publication p
           WHERE to_jsonb(p) ->> 'pubgencols' = 'n' AND (pubupdate OR pubdelete)
             AND pubname IN (SELECT pubname FROM pg_publication_tables WHERE (schemaname, tablename) = (n.nspname, c.relname))
           ORDER BY 1) ELSE '{}' END AS omit_generated,
       ARRAY(SELECT json_build_object(
                 'name', a.attname, 'base_type', format_type(base.oid, -1),
                 'collate', coalesce((SELECT format('COLLATE %s.%I', collnamespace::regnamespace, collname)
                                      FROM pg_collation WHERE oid = a.attcollation), ''))
             FROM pg_index i
             CROSS JOIN generate_series(0, i.indnkeyatts - 1) k
             JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = i.indkey[k]
             CROSS JOIN LATERAL (
                 WITH RECURSIVE chain(oid, depth) AS (
                     SELECT a.atttypid, 0
                     UNION ALL SELECT d.typbasetype, depth + 1 FROM chain JOIN pg_type d USING (oid) WHERE d.typtype = 'd')
                 SELECT oid FROM chain ORDER BY depth DESC LIMIT 1) base
             WHERE i.indrelid = c.oid AND i.indisprimary AND i.indimmediate AND NOT i.indisexclusion AND i.indisvalid
             ORDER BY k) AS key,
       (SELECT coalesce(json_object_agg(attname, format_type(atttypid, atttypmod)
                                                 || CASE attgenerated WHEN '' THEN '' ELSE ' GENERATED' END), '{}')
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns,
       ARRAY({rules}) AS rules,
       ARRAY(SELECT pg_get_partkeydef(oid) FROM pg_class WHERE oid = ANY (family.oids) AND relkind = 'p'
             UNION SELECT pg_get_expr(relpartbound, 0) FROM pg_class WHERE oid = ANY (family.oids) AND relispartition) AS partitioning,
       ARRAY(SELECT indexrelid::regclass::text FROM pg_index
             WHERE indrelid = ANY (family.oids) AND (indisunique OR indisexclusion) AND NOT indisprimary ORDER BY 1) AS other_unique,
       EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND contype = 'f') AS has_foreign_key,
       EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = ANY (family.oids)) AS is_subscribed,
       (SELECT count(*) FROM pg_trigger WHERE tgrelid = ANY (family.oids) AND tgname LIKE 'pgbraid\_stamp\_%' AND tgenabled = 'A')
           = 3 * cardinality(family.oids) AS has_triggers,
       ARRAY(SELECT json_build_object('name', s.seqrelid::regclass::text, 'column', a.attname, 'is_whole_key', bool_or(i.indnkeyatts = 1))
             FROM pg_index i
             JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1])
             CROSS JOIN LATERAL (
                 SELECT d.refobjid FROM pg_attrdef f JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = f.oid
                 WHERE (f.adrelid, f.adnum) = (c.oid, a.attnum) AND d.refclassid = 'pg_class'::regclass
                 UNION
                 -- A partition uses the identity sequence of its root.
                 SELECT d.objid FROM pg_attribute r JOIN pg_depend d ON (d.refobjid, d.refobjsubid) = (r.attrelid, r.attnum)
                 WHERE (r.attrelid, r.attname) = (coalesce(pg_partition_root(c.oid), c.oid), a.attname)
                   AND d.classid = 'pg_class'::regclass AND d.refclassid = 'pg_class'::regclass AND d.deptype = 'i') used(oid)
             JOIN pg_sequence s ON s.seqrelid = used.oid
             WHERE i.indrelid = c.oid AND i.indisunique GROUP BY s.seqrelid, a.attname ORDER BY a.attname) AS sequences
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
CROSS JOIN LATERAL (
    WITH RECURSIVE tree(oid) AS (
        SELECT c.oid
        UNION ALL
        SELECT i.inhrelid FROM tree JOIN pg_inherits i ON i.inhparent = tree.oid WHERE c.relkind = 'p')
    SELECT array_agg(oid) AS oids, bool_and(pg_has_role(relowner, 'USAGE')) AS is_owned,
           bool_or(pg_relation_size(oid) > 0) AS has_pages,
           bool_or(reltoastrelid <> 0 OR relreplident <> 'd') AS takes_full,
           CASE WHEN bool_or(reltoastrelid <> 0 OR relreplident IN ('i', 'n'))
                THEN coalesce(array_agg(oid::regclass::text) FILTER (WHERE relreplident <> 'f'), '{}') ELSE '{}' END AS lack_full
    FROM tree JOIN pg_class USING (oid)
) family
CROSS JOIN LATERAL (
    SELECT bool_or(attgenerated = 's') IS TRUE AS has_stored, bool_or(attgenerated = 'v') IS TRUE AS has_virtual
    FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped
) generated
WHERE c.oid = ANY ($1::oid[])
