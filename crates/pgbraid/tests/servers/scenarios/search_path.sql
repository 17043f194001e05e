-- A function in an index or a constraint may rely on the database's search_path.
--- both
CREATE FUNCTION helper(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 * 2';
CREATE FUNCTION doubled(int) RETURNS int IMMUTABLE LANGUAGE sql SET search_path = public AS 'SELECT helper($1)';
CREATE FUNCTION loose(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT helper($1)';
CREATE TABLE t (id int PRIMARY KEY, v int CHECK (loose(v) >= 0));
CREATE INDEX ON t (doubled(v));
-- From 17 on, CREATE INDEX itself has no search_path, so the function changes afterwards.
CREATE OR REPLACE FUNCTION doubled(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT helper($1)';
--- source
INSERT INTO t SELECT n, n FROM generate_series(1, 30) n;
--- changes
INSERT INTO t SELECT n, n FROM generate_series(31, 300) n;
UPDATE t SET v = v + 1 WHERE id < 50;
DELETE FROM t WHERE id > 280;
