-- The shape of each table in $1 under the publications in $3, with its hash, unless that is the one in $2.
-- The arrays have the fields of the structs in the core's drift/shape.rs. It locks no table.
WITH chosen AS MATERIALIZED (
    SELECT oid, xmin::text::int8 AS version, puballtables FROM pg_publication WHERE pubname = ANY ($3::name[])
)
SELECT hash, shape::json
FROM unnest($1::oid[], $2::int8[]) known(oid, known_hash),
LATERAL (SELECT * FROM pg_class WHERE oid = known.oid OFFSET 0) c,
LATERAL (SELECT ARRAY(SELECT oid::int8 FROM pg_publication_rel WHERE prrelid = c.oid ORDER BY 1) AS listings OFFSET 0) listed,
LATERAL (
    SELECT json_agg(json_build_array(attnum, attname, a.xmin::text::int8, atttypid::int8, array_to_string(attmissingval, ''),
                                     atthasdef OR attidentity <> '' OR atttypid >= 16384)
                    ORDER BY attnum) AS columns,
           bool_or(atttypid >= 16384) AS has_own_types
    FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
) columns,
LATERAL (
    SELECT CASE WHEN has_own_types THEN ARRAY(
        SELECT DISTINCT part.oid FROM pg_attribute a, LATERAL ({type_parts}) part
        WHERE attrelid = c.oid AND attnum > 0 AND atttypid >= 16384 ORDER BY 1) END AS types OFFSET 0
) used,
LATERAL (
    SELECT json_build_array(
        c.oid::int8, ARRAY[c.relfilenode::int8, c.reltoastrelid::int8], coalesce(columns, '[]'),
        CASE WHEN c.relkind <> 'p' THEN '{}' ELSE ARRAY(
            WITH RECURSIVE below(oid, attachment) AS (
                SELECT inhrelid, xmin::text::int8 FROM pg_inherits WHERE inhparent = c.oid
                UNION ALL
                SELECT i.* FROM below, LATERAL (SELECT inhrelid, xmin::text::int8 FROM pg_inherits WHERE inhparent = below.oid OFFSET 0) i)
            SELECT json_build_array(
                leaf.oid::int8, leaf.oid::regclass::text, ARRAY[leaf.relfilenode::int8, leaf.reltoastrelid::int8], attachment,
                -- ATTACH PARTITION updates the row of each column, but not those of the system columns.
                leaf.relfilenode IN (0, leaf.oid) AND EXISTS (
                    SELECT FROM pg_attribute system JOIN pg_attribute a ON a.attrelid = leaf.oid AND a.attnum > 0 AND NOT a.attisdropped
                    WHERE (system.attrelid, system.attnum) = (leaf.oid, -1) AND a.xmin = system.xmin AND a.cmin = system.cmin),
                {has_other_identity})
            FROM below, LATERAL (SELECT * FROM pg_class WHERE oid = below.oid OFFSET 0) leaf ORDER BY leaf.oid) END,
        CASE WHEN types IS NULL THEN '{}' ELSE ARRAY(
            SELECT json_build_array(oid::int8, enumtypid::regtype::text, enumlabel, xmin::text::int8)
            FROM pg_enum WHERE enumtypid = ANY (types) ORDER BY oid) END,
        CASE WHEN types IS NULL THEN '{}' ELSE ARRAY(
            SELECT json_build_array(oid::int8, ARRAY(SELECT attnum FROM pg_attribute
                                                     WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY 1))
            FROM pg_type WHERE oid = ANY (types) AND typtype = 'c' ORDER BY oid) END,
        ARRAY(SELECT json_build_array(p.oid::int8, version) FROM chosen p
              WHERE puballtables OR c.relispartition
                 OR (SELECT true FROM pg_publication_rel WHERE (prrelid, prpubid) = (c.oid, p.oid))
                 OR (SELECT true FROM {schemas} s WHERE (pnnspid, pnpubid) = (c.relnamespace, p.oid))
              ORDER BY p.oid),
        listings,
        CASE WHEN (SELECT NOT bool_or(puballtables) FROM chosen)
                  AND (SELECT true FROM pg_publication_rel WHERE prrelid = c.oid AND prpubid IN (SELECT oid FROM chosen) LIMIT 1) IS NULL
        THEN (
            WITH RECURSIVE above(oid, version) AS (
                SELECT c.oid, ''
                UNION ALL
                SELECT i.* FROM above, LATERAL (SELECT inhparent, xmin::text FROM pg_inherits WHERE inhrelid = above.oid OFFSET 0) i)
            SELECT string_agg(concat(version, '/', (SELECT min(xmin::text) FROM pg_depend
                                                    WHERE (classid, objid, refclassid) = ('pg_class'::regclass, above.oid, 'pg_namespace'::regclass))), ' ')
            FROM above) END
    )::text AS shape OFFSET 0
) built,
hashtextextended(shape COLLATE "C", 0) hash
WHERE hash <> known_hash
