-- Types that need text: arrays and composites are not flattened, and nothing is cut by a cast.
--- both
CREATE EXTENSION citext;
CREATE EXTENSION hstore;
CREATE TYPE mood AS ENUM ('NULL', 'so, so', '"');
CREATE TYPE pair AS (x int, y text);
CREATE TYPE span AS RANGE (subtype = float8);
CREATE DOMAIN code AS varchar(4) NOT NULL DEFAULT 'none';
CREATE DOMAIN numbers AS int[];
CREATE DOMAIN feeling AS mood;
CREATE TABLE keyed (
    id int PRIMARY KEY, a mood, b mood[], c pair, d pair[], e span, f int4multirange, g code, h numbers, i int[], j text[],
    k box, l box[], m path, n polygon, o circle, p line, q xml, r interval, s tsvector, t tsquery, u jsonpath, v citext,
    w hstore, x regclass, y json[], z char(3), aa bit(4), ab bool, ac inet, ad bytea, ae float8, af int2vector, ag tid,
    ah aclitem, ai pg_snapshot);
CREATE TABLE keyless (LIKE keyed INCLUDING DEFAULTS);
ALTER TABLE keyless REPLICA IDENTITY FULL;
CREATE TABLE odd_key (a feeling, b int[], c pair, n int, PRIMARY KEY (a, b, c));
--- changes
INSERT INTO keyed VALUES
    (1, 'NULL', '{"NULL",NULL,"so, so"}', (NULL, NULL), ARRAY[(1, 'a"b\c'), NULL]::pair[], '[0.1,1e100)', '{[1,3),[7,9)}',
     'abcd', '{1,NULL}', '[0:1][-1:0]={{1,2},{3,4}}', '{"","NULL",NULL,"{","\\"}', '(1,1),(0,0)', '{(1,1),(0,0);(3,3),(2,2)}',
     '[(0,0),(1,1)]', '((0,0),(1,1),(1,0))', '<(0,0),2>', '{1,2,3}', 'text <b>and</b> a fragment', '-1 day +2 hours',
     'a:1A b', 'a & !b', '$.a[*] ? (@ > 1)', 'MiXeD', 'a=>NULL, "b c"=>"d"', 'keyed', ARRAY['{"a":  1}'::json], 'a', '1010',
     true, '10.0.0.1', '\x5c00', 0.1::float8 + 0.2, '1 2', '(0,1)', 'postgres=r/postgres', '10:20:15');
INSERT INTO keyed (id, a, b, c, i, j, r) VALUES (2, '"', '{}', (1, ''), '{}', '{NULL}', '1 year -3 mons 24:00');
INSERT INTO keyed (id) VALUES (3);
INSERT INTO keyed SELECT (json_populate_record(original, json_build_object('id', id + 3 * copy))).*
FROM keyed original, generate_series(1, 150) copy;
INSERT INTO keyless SELECT * FROM keyed;
UPDATE keyed SET g = 'new' WHERE id < 200;
UPDATE keyless SET g = 'new' WHERE id < 200;
UPDATE keyed SET id = -id WHERE id = 1;
UPDATE keyless SET id = -id WHERE id = 1;
DELETE FROM keyed WHERE id > 400;
DELETE FROM keyless WHERE id > 400;
INSERT INTO odd_key SELECT 'so, so', ARRAY[n, NULL], (n % 2, NULL)::pair, n FROM generate_series(1, 40) n;
UPDATE odd_key SET n = -n WHERE n > 10;
UPDATE odd_key SET a = '"' WHERE n = 1;
DELETE FROM odd_key WHERE n < -20;
