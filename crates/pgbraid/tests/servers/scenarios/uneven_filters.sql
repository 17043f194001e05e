-- Inserts have another row filter than updates, so an update may miss its row, or arrive as an insert of one that exists.
--- both
CREATE TABLE t (id int PRIMARY KEY, v int);
--- source
\if :row_filters
CREATE PUBLICATION inserts FOR TABLE t WHERE (id < 20) WITH (publish = 'insert');
CREATE PUBLICATION changes FOR TABLE t WHERE (id > 10) WITH (publish = 'update, delete');
\endif
CREATE VIEW compare.t AS SELECT * FROM t WHERE id BETWEEN 11 AND 19;
--- target
CREATE VIEW compare.t AS SELECT * FROM t WHERE id BETWEEN 11 AND 19;
--- changes
INSERT INTO t SELECT n, 0 FROM generate_series(1, 30) n;
UPDATE t SET v = 1;
DELETE FROM t WHERE id IN (1, 15, 25);
UPDATE t SET id = 15, v = 2 WHERE id = 2;
