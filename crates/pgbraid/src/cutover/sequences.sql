-- Every sequence, with the columns that it fills and what the role may do with it.
WITH fills(sequence, relation, attnum) AS (
    SELECT objid, refobjid, refobjsubid FROM pg_depend JOIN pg_sequence ON seqrelid = objid
    WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass AND deptype IN ('a', 'i')
    UNION
    SELECT refobjid, adrelid, adnum FROM pg_depend JOIN pg_attrdef d ON d.oid = objid JOIN pg_sequence ON seqrelid = refobjid
    WHERE classid = 'pg_attrdef'::regclass AND refclassid = 'pg_class'::regclass
), filled AS MATERIALIZED (
    SELECT f.sequence, json_agg(json_build_array(json_build_object('schema', n.nspname, 'table', c.relname), a.attname)
                                ORDER BY n.nspname, c.relname, a.attname) AS columns
    FROM fills f JOIN pg_class c ON c.oid = f.relation JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = f.attnum
    GROUP BY f.sequence
)
SELECT json_build_object(
           'name', json_build_object('schema', n.nspname, 'table', c.relname), 'increment', seqincrement,
           'min', seqmin, 'max', seqmax, 'cycles', seqcycle, 'columns', coalesce(filled.columns, '[]')) AS sequence,
       has_schema_privilege(n.oid, 'USAGE') AS may_reach,
       has_sequence_privilege(seqrelid, 'SELECT') IS NOT FALSE AS may_read,
       has_sequence_privilege(seqrelid, 'UPDATE') IS NOT FALSE AS may_set
FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN filled ON filled.sequence = seqrelid
WHERE c.relpersistence <> 't' AND n.nspname <> 'pgbraid'
ORDER BY c.oid
