-- All that decides whether the table c accepts a row, and what it then stores. It leaves out the names of constraints and
-- indexes. It is a subquery of facts.sql.
WITH a AS (SELECT * FROM pg_attribute WHERE attrelid = ANY (family.oids) AND attnum > 0 AND NOT attisdropped),
     part AS (SELECT DISTINCT part.oid FROM a, LATERAL ({type_parts}) part WHERE a.atttypid >= 16384)
SELECT format('NOT NULL on column %I', attname) FROM a WHERE attnotnull
UNION
SELECT format('column %I GENERATED AS %s', attname, pg_get_expr(adbin, adrelid))
FROM a JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE attgenerated <> ''
UNION
SELECT format('COLLATE %I on column %I', collname, attname) FROM a JOIN pg_collation l ON l.oid = attcollation WHERE l.oid <> 100
UNION
SELECT format('collation %I with %s', collname, concat_ws(', ', 'provider ' || collprovider::text, 'locale ' || collcollate,
              'locale ' || coalesce(it ->> 'colllocale', it ->> 'colliculocale'), 'rules ' || (it ->> 'collicurules'),
              CASE WHEN NOT collisdeterministic THEN 'not deterministic' END))
FROM pg_collation l, to_jsonb(l) it
WHERE l.oid >= 16384 AND l.oid IN (SELECT attcollation FROM a UNION SELECT unnest(indcollation) FROM pg_index WHERE indrelid = ANY (family.oids))
UNION
-- A constraint that is not valid holds for new rows too.
SELECT regexp_replace(pg_get_constraintdef(oid), ' NOT VALID$', '') FROM pg_constraint
WHERE conrelid = ANY (family.oids) AND contype IN ('c', 'x')
UNION
SELECT format('a unique index on %s', regexp_replace(substring(pg_get_indexdef(indexrelid) FROM ' USING \w+ (\(.*)$'),
                                                     ' (INCLUDE|WITH) \([^)]*\)', '', 'g'))
FROM pg_index WHERE indrelid = ANY (family.oids) AND indisunique AND NOT indisprimary AND indisready
UNION
SELECT format('type %s with %s', oid::regtype, rule) FROM part, LATERAL (
    SELECT regexp_replace(pg_get_constraintdef(k.oid), ' NOT VALID$', '') FROM pg_constraint k WHERE contypid = part.oid AND contype = 'c'
    UNION ALL SELECT 'NOT NULL' FROM pg_type t WHERE t.oid = part.oid AND typnotnull
    UNION ALL SELECT 'the base type ' || format_type(typbasetype, typtypmod) FROM pg_type t WHERE t.oid = part.oid AND typtype = 'd'
    UNION ALL SELECT 'the labels ' || array_agg(enumlabel ORDER BY enumsortorder)::text FROM pg_enum WHERE enumtypid = part.oid HAVING count(*) > 0
    UNION ALL SELECT 'the fields ' || string_agg(format('%I %s', f.attname, format_type(f.atttypid, f.atttypmod)), ', ' ORDER BY f.attnum)
              FROM pg_type t JOIN pg_attribute f ON f.attrelid = t.typrelid AND f.attnum > 0 AND NOT f.attisdropped
              WHERE t.oid = part.oid HAVING count(*) > 0
) rules(rule)
UNION
SELECT format('trigger %I, which fires for replicated rows', tgname) FROM pg_trigger
WHERE tgrelid = ANY (family.oids) AND tgenabled IN ('A', 'R') AND tgname NOT LIKE 'pgbraid\_%' AND NOT tgisinternal
  -- Only a BEFORE trigger for each row can change or drop the row.
  AND tgtype & 3 = 3
UNION
SELECT format('function %s with the MD5 sum %s', p.oid::regprocedure, md5(concat(prosrc, pg_get_function_sqlbody(p.oid))))
FROM pg_proc p JOIN pg_depend ON (refclassid, refobjid) = (p.tableoid, p.oid)
WHERE (classid, objid) IN (
    SELECT tableoid, oid FROM pg_constraint WHERE (conrelid = ANY (family.oids) OR contypid IN (TABLE part)) AND contype = 'c'
    UNION ALL SELECT 'pg_class'::regclass, indexrelid FROM pg_index WHERE indrelid = ANY (family.oids) AND (indisunique OR indisexclusion)
    UNION ALL SELECT d.tableoid, d.oid FROM pg_attrdef d JOIN a ON (adrelid, adnum) = (attrelid, attnum) WHERE attgenerated <> '')
