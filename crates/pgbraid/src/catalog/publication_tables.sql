-- The tables that the publications in $1 send changes under.
--
-- pg_publication_tables gives the same list, but it locks each table, and so would wait behind any DDL.
WITH RECURSIVE candidate AS (
    SELECT c.oid, c.relkind
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p') AND c.relpersistence = 'p'
      AND n.nspname NOT IN ('pgbraid', 'information_schema')
), lineage(relid, ancestor) AS (
    SELECT oid, oid FROM candidate
    UNION ALL
    SELECT l.relid, i.inhparent
    FROM lineage l JOIN pg_inherits i ON i.inhrelid = l.ancestor JOIN pg_class c ON c.oid = i.inhrelid AND c.relispartition
), chosen AS (
    SELECT *, to_jsonb(p) ->> 'pubgencols' = 's' AS generated,
           obj_description(oid, 'pg_publication') LIKE 'Kept by pgbraid %' IS TRUE AS is_own
    FROM pg_publication p WHERE pubname = ANY ($1::name[])
), entry(relid, pubid, entry, filter, list) AS (
    SELECT c.oid, p.oid, p.oid, NULL, NULL::int2[] FROM candidate c, chosen p WHERE p.puballtables
        -- pgbraid's own publication is not meant to hold the tables of extensions, which their scripts fill.
        AND NOT (p.is_own AND EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e') OFFSET 0))
    UNION ALL
    SELECT l.relid, r.prpubid, r.oid, CASE WHEN l.relid = l.ancestor THEN regexp_replace({filter}::text, ':location -?\d+', '', 'g') END,
           CASE WHEN l.relid = l.ancestor THEN {list} END
  FROM lineage l JOIN pg_publication_rel r ON r.prrelid = l.ancestor
    UNION ALL
    SELECT l.relid, s.pnpubid, s.oid, NULL, NULL
    FROM lineage l JOIN pg_class c ON c.oid = l.ancestor JOIN {schemas} s ON s.pnnspid = c.relnamespace
), sent AS (
    SELECT c.oid, n.nspname, c.relname, array_agg(e.entry::int8 ORDER BY e.entry) AS entries,
           string_agg(concat_ws(';', CASE WHEN pubinsert THEN concat_ws(' ', 'insert', hash) END,
                                CASE WHEN pubupdate THEN concat_ws(' ', 'update', hash) END,
                                CASE WHEN pubdelete THEN concat_ws(' ', 'delete', hash) END, CASE WHEN pubtruncate THEN 'truncate' END,
                                CASE WHEN generated THEN 'generated' END, concat_ws(' ', 'columns', array_to_string(list, ','))),
                      ';') AS sends,
           CASE WHEN bool_or(filter IS NOT NULL) AND EXISTS (
                -- Some kind of change is sent for fewer rows than another kind.
                SELECT FROM (VALUES (array_agg(filter) FILTER (WHERE pubinsert)), (array_agg(filter) FILTER (WHERE pubupdate)),
                                    (array_agg(filter) FILTER (WHERE pubdelete))) kind(filters)
                WHERE array_position(filters, NULL) IS NULL AND NOT filters @> array_agg(e.filter)) THEN 'uneven_filters'
              WHEN bool_or(pubinsert) AND bool_or(pubupdate) AND bool_or(pubdelete) AND bool_or(pubtruncate) THEN 'whole'
              ELSE 'partial' END AS coverage
    -- A join with `candidate` would be a nested loop with no index if the statistics of pg_class are stale.
    FROM entry e JOIN chosen p ON p.oid = e.pubid JOIN pg_class c ON c.oid = e.relid JOIN pg_namespace n ON n.oid = c.relnamespace,
         hashtextextended(e.filter COLLATE "C", 0) hash
    WHERE p.pubviaroot OR c.relkind = 'r'
    GROUP BY c.oid, n.nspname, c.relname
)
SELECT oid::int8, json_build_object('schema', nspname, 'table', relname) AS name, entries, coverage,
       ARRAY(SELECT DISTINCT string_to_table(sends, ';') ORDER BY 1) AS sends
FROM sent
WHERE oid NOT IN (SELECT relid FROM lineage WHERE ancestor <> relid AND (ancestor IN (SELECT oid FROM sent)) IS TRUE)
ORDER BY oid
