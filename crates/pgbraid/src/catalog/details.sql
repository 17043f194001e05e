-- What the stream does not say about each table in $1, under the publications in $2. It locks no table.
SELECT json_build_array(c.oid::int8, json_build_object(
    'columns', ARRAY(SELECT json_build_object('name', attname)
                     FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
    'generated', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped ORDER BY attnum),
    'has_column_list', EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
                               WHERE r.prrelid = c.oid AND p.pubname = ANY ($2::name[]) AND {list} IS NOT NULL),
    'types', ARRAY(SELECT json_build_object('oid', a.atttypid::int8, 'typmod', a.atttypmod, 'leaves', {leaves})
                   FROM (SELECT DISTINCT atttypid, atttypmod FROM pg_attribute WHERE attrelid = c.oid AND atttypid >= 10000 ORDER BY 1, 2) a)))
FROM pg_class c WHERE c.oid = ANY ($1::oid[])
