-- The large objects in $1 that exist, each with the statements for its owner, grants and comment. Their contents are
-- hashed in pieces of $2 bytes.
SELECT m.oid::int8, size,
       (SELECT coalesce(encode(sha256(string_agg(sha256(lo_get(m.oid, at, $2::int)), '' ORDER BY at)), 'base64'), '')
        FROM generate_series(0, size - 1, $2::int) at) AS hash,
       concat(format('ALTER LARGE OBJECT %s OWNER TO %s;', m.oid, lomowner::regrole),
              CASE WHEN lomacl IS NOT NULL THEN format('REVOKE ALL ON LARGE OBJECT %s FROM %s;', m.oid, lomowner::regrole) END,
              (SELECT string_agg(format('GRANT %s ON LARGE OBJECT %s TO %s%s;', privilege_type, m.oid,
                                                 CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                                                 CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END), '') FROM aclexplode(lomacl)),
              (SELECT format('COMMENT ON LARGE OBJECT %s IS %L;', objoid, description) FROM pg_description
               WHERE (objoid, classoid, objsubid) = (m.oid, 'pg_largeobject'::regclass, 0))) AS properties
-- The object is opened for reading, and closed once its end is found.
FROM pg_largeobject_metadata m, lo_open(m.oid, 262144) descriptor, lo_lseek64(descriptor, 0, 2) size, lo_close(descriptor + sign(size)::int * 0)
WHERE m.oid = ANY ($1::oid[])
