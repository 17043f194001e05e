-- A function in an index of the source may rely on the database's search_path.
--- both
CREATE TABLE t (id int PRIMARY KEY, v int);
--- source
CREATE FUNCTION helper(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 * 2';
CREATE FUNCTION doubled(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT public.helper($1)';
CREATE INDEX ON t (doubled(v));
-- From 17 on, CREATE INDEX itself has no search_path, so the function changes afterwards.
CREATE OR REPLACE FUNCTION doubled(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT helper($1)';
INSERT INTO t SELECT n, n FROM generate_series(1, 30) n;
--- changes
UPDATE t SET v = v + 1 WHERE id < 20;
