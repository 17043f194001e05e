-- The target computes its generated columns, and takes the source's identity values.
--- both
CREATE TABLE computed (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (2 * n) STORED, n int);
CREATE TABLE by_identity (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int, big text);
ALTER TABLE by_identity ALTER big SET STORAGE EXTERNAL;
CREATE TABLE beside_key (id int PRIMARY KEY, ticket int GENERATED ALWAYS AS IDENTITY, n int);
CREATE TABLE only_identity (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY);
--- source
\if :published_generated_columns
CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_generated_columns = stored);
\endif
INSERT INTO computed (id, n) SELECT n, n FROM generate_series(1, 30) n;
INSERT INTO by_identity (n, big) SELECT n, repeat(md5(n::text), 100) FROM generate_series(1, 30) n;
INSERT INTO beside_key (id) SELECT generate_series(1, 30);
--- changes
INSERT INTO computed (id, n) SELECT n, n FROM generate_series(31, 300) n;
UPDATE computed SET n = -n WHERE id % 2 = 0;
UPDATE by_identity SET n = 0;
UPDATE by_identity SET id = DEFAULT WHERE id = 1;
UPDATE by_identity SET id = DEFAULT WHERE id < 20;
INSERT INTO by_identity (n) SELECT generate_series(1, 300);
UPDATE beside_key SET n = 1 WHERE id = 30;
UPDATE beside_key SET ticket = DEFAULT WHERE id = 1;
BEGIN;
UPDATE beside_key SET n = 2;
UPDATE beside_key SET ticket = DEFAULT WHERE id % 2 = 0;
COMMIT;
INSERT INTO only_identity SELECT FROM generate_series(1, 9);
UPDATE only_identity SET id = DEFAULT WHERE id < 4;
