-- Several publications combine, for the copy as for the stream. 14 has no filters or lists.
--- both
CREATE SCHEMA whole;
CREATE TABLE filtered (id int PRIMARY KEY, note text);
CREATE TABLE narrowed (id int PRIMARY KEY, shown text, secret text);
CREATE TABLE whole.t (id int PRIMARY KEY);
CREATE TABLE private (id int PRIMARY KEY);
--- source
\if :row_filters
CREATE PUBLICATION low FOR TABLE filtered WHERE (id < 20), narrowed (id, shown), whole.t WHERE (id = 1);
CREATE PUBLICATION "High" FOR TABLE filtered WHERE (id > 80 AND id % 10 <> 5), TABLES IN SCHEMA whole;
CREATE VIEW compare.filtered AS SELECT * FROM filtered WHERE id < 20 OR (id > 80 AND id % 10 <> 5);
CREATE VIEW compare.narrowed AS SELECT id, shown, NULL AS secret FROM narrowed;
\else
CREATE PUBLICATION low FOR TABLE filtered, narrowed;
CREATE PUBLICATION "High" FOR TABLE filtered, whole.t;
CREATE VIEW compare.filtered AS TABLE filtered;
CREATE VIEW compare.narrowed AS TABLE narrowed;
\endif
CREATE VIEW compare.rest AS SELECT (SELECT sum(id) FROM whole.t), 0 AS private;
INSERT INTO filtered SELECT n, 'first' FROM generate_series(1, 100, 2) n;
INSERT INTO narrowed VALUES (1, 'a', 'b');
INSERT INTO whole.t VALUES (1), (2);
INSERT INTO private VALUES (1);
--- target
CREATE VIEW compare.filtered AS TABLE filtered;
CREATE VIEW compare.narrowed AS TABLE narrowed;
CREATE VIEW compare.rest AS SELECT (SELECT sum(id) FROM whole.t), (SELECT count(*) FROM private) AS private;
--- changes
INSERT INTO filtered SELECT n, 'second' FROM generate_series(2, 100, 2) n;
UPDATE filtered SET note = 'third' WHERE id % 3 = 0;
UPDATE filtered SET id = -50 WHERE id = 50;
UPDATE filtered SET id = 50 WHERE id = 10;
DELETE FROM filtered WHERE id % 7 = 0;
INSERT INTO narrowed VALUES (2, 'c', 'd');
UPDATE narrowed SET shown = 'e', secret = 'f';
INSERT INTO whole.t VALUES (3);
INSERT INTO private VALUES (2);
