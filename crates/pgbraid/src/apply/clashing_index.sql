-- The unique or exclusion index named $1, on one of the tables in $2.
SELECT i.indrelid::regclass::text AS table, coalesce(pg_get_expr(i.indpred, i.indrelid), 'true') AS predicate,
       i.indnullsnotdistinct AS nulls_clash,
       ARRAY(SELECT json_build_object(
                 'expression', pg_get_indexdef(i.indexrelid, k + 1, false),
                 'operator', (SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator
                              WHERE oid = coalesce(x.conexclop[k + 1], (
                                  SELECT amopopr FROM pg_amop
                                  WHERE (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (oc.opcfamily, oc.opcintype, oc.opcintype, 3)))),
                 'collate', coalesce((SELECT format('COLLATE %s.%I', collnamespace::regnamespace, collname)
                                      FROM pg_collation WHERE oid = i.indcollation[k]), ''))
             FROM generate_series(0, i.indnkeyatts - 1) k JOIN pg_opclass oc ON oc.oid = i.indclass[k] ORDER BY k) AS parts
FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
LEFT JOIN pg_constraint x ON (x.conindid, x.conrelid) = (i.indexrelid, i.indrelid) AND x.conexclop IS NOT NULL
WHERE c.relname = $1 AND i.indrelid = ANY ($2::oid[])
