-- Without a key a row is its exact image, and of equal rows only as many change as on the source.
--- both
CREATE TABLE bare (n numeric, f float8, i interval, j json, b box, s text, k jsonb);
CREATE TABLE indexed (LIKE bare);
CREATE INDEX ON indexed (n, s);
CREATE TABLE keyed (id int PRIMARY KEY, v text);
ALTER TABLE bare REPLICA IDENTITY FULL;
ALTER TABLE indexed REPLICA IDENTITY FULL;
ALTER TABLE keyed REPLICA IDENTITY FULL;
--- source
INSERT INTO bare
SELECT n::numeric, f::float8, i::interval, '{}', b::box, s, k::jsonb
FROM unnest('{1.0,1.00,NULL}'::text[]) n, unnest('{0,-0}'::text[]) f, unnest('{1 day,24:00}'::text[]) i,
     unnest(ARRAY['(1,4),(0,0)', '(2,2),(0,0)']) b, unnest(ARRAY['', NULL]) s, unnest('{1,1.0}'::text[]) k, generate_series(1, 3);
INSERT INTO indexed TABLE bare;
INSERT INTO keyed SELECT n, NULL FROM generate_series(1, 50) n;
--- changes
SELECT format(statement, name) FROM unnest('{bare,indexed}'::text[]) name, unnest(ARRAY[
    $$DELETE FROM %1$s WHERE ctid = (SELECT max(ctid) FROM %1$s WHERE n::text = '1.00')$$,
    $$UPDATE %1$s SET s = 'one' WHERE ctid = (SELECT max(ctid) FROM %1$s WHERE n IS NULL)$$,
    $$DELETE FROM %1$s WHERE ctid IN (SELECT ctid FROM %1$s WHERE f::text = '-0' ORDER BY md5(ctid::text) LIMIT 50)$$,
    $$UPDATE %1$s SET j = '[]' WHERE ctid IN (SELECT ctid FROM %1$s ORDER BY md5(ctid::text) LIMIT 90)$$,
    $$UPDATE %1$s SET n = CASE n::text WHEN '1.0' THEN 1.00 ELSE 1.0 END WHERE i::text = '1 day'$$,
    $$INSERT INTO %1$s SELECT * FROM %1$s WHERE s = ''$$,
    $$UPDATE %1$s SET s = s$$,
    $$DELETE FROM %1$s WHERE ctid IN (SELECT ctid FROM %1$s ORDER BY md5(ctid::text) LIMIT 70)$$]) statement \gexec
UPDATE keyed SET v = 'set' WHERE id % 2 = 0;
UPDATE keyed SET id = -id WHERE id % 3 = 0;
DELETE FROM keyed WHERE id % 5 = 0;
