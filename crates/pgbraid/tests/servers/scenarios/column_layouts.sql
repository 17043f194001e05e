-- Columns are matched by name. The target's own columns stay with their row, and only with it.
--- source
CREATE TABLE t (gone int, id int PRIMARY KEY, a varchar(5), b int, c float4, spare text);
ALTER TABLE t DROP gone;
INSERT INTO t SELECT n, 'v' || n, n, n / 4.0 FROM generate_series(1, 60) n;
CREATE TABLE same_width (id int PRIMARY KEY, n int);
INSERT INTO same_width VALUES (1, 42);
CREATE TABLE no_columns ();
ALTER TABLE no_columns REPLICA IDENTITY FULL;
INSERT INTO no_columns DEFAULT VALUES;
CREATE VIEW compare.t AS SELECT id, a, b, c, 'own' AS own FROM t;
CREATE VIEW compare.same_width AS SELECT * FROM same_width;
CREATE VIEW compare.no_columns AS SELECT count(*) FROM no_columns;
CREATE VIEW compare.kept AS VALUES (1001, true), (2, false), (3, true);
--- target
CREATE TABLE t (own text NOT NULL DEFAULT 'own', c float8, gone int, b numeric, a text, id bigint PRIMARY KEY, spare text,
                arrival serial, later int);
ALTER TABLE t DROP gone;
CREATE TABLE same_width (id int PRIMARY KEY, n float4);
CREATE TABLE no_columns ();
CREATE VIEW compare.t AS SELECT id, a, b, c, own FROM t;
CREATE VIEW compare.same_width AS SELECT * FROM same_width;
CREATE VIEW compare.no_columns AS SELECT count(*) FROM no_columns;
\if :copied
CREATE VIEW compare.kept AS SELECT id, id <> 2 FROM t WHERE id IN (1001, 2, 3);
\else
CREATE VIEW compare.kept AS SELECT id, arrival <= 60 FROM t WHERE id IN (1001, 2, 3);
\endif
--- changes
UPDATE t SET b = b + 1;
UPDATE t SET id = 1001 WHERE id = 1;
BEGIN;
DELETE FROM t WHERE id = 2;
INSERT INTO t VALUES (2, 'again');
COMMIT;
BEGIN;
UPDATE t SET a = 'old' WHERE id > 30;
ALTER TABLE t DROP spare, ADD later int;
UPDATE t SET a = 'new', later = 1 WHERE id > 40;
COMMIT;
INSERT INTO same_width SELECT n, 42 FROM generate_series(2, 300) n;
INSERT INTO no_columns SELECT FROM generate_series(1, 300);
INSERT INTO no_columns DEFAULT VALUES;
DELETE FROM no_columns WHERE ctid IN (SELECT ctid FROM no_columns LIMIT 1);
DELETE FROM no_columns WHERE ctid IN (SELECT ctid FROM no_columns LIMIT 300);
INSERT INTO no_columns SELECT FROM generate_series(1, 3);
