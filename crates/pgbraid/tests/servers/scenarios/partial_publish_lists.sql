-- Where some kinds of change are not published, missing rows and repeated keys are legal.
--- both
CREATE TABLE updates_only (id int PRIMARY KEY, v int);
CREATE TABLE never_deleted (id int PRIMARY KEY, v int);
--- source
CREATE TABLE archive (id int PRIMARY KEY, v int);
CREATE PUBLICATION updates FOR TABLE updates_only WITH (publish = 'update');
CREATE PUBLICATION inserts FOR TABLE archive WITH (publish = 'insert');
CREATE PUBLICATION writes FOR TABLE never_deleted WITH (publish = 'insert, update');
INSERT INTO updates_only VALUES (1, 0), (2, 0);
CREATE VIEW compare.updates_only AS VALUES (1, 1), (20, 1);
CREATE VIEW compare.archive AS VALUES (1, 1), (1, 2), (2, 1);
CREATE VIEW compare.never_deleted AS VALUES (1, 2), (2, 2);
--- target
CREATE TABLE archive (id int, v int);
\if :copied
CREATE VIEW compare.updates_only AS SELECT * FROM updates_only WHERE id <> 30;
CREATE VIEW compare.archive AS TABLE archive UNION ALL VALUES (1, 1), (2, 1);
CREATE VIEW compare.never_deleted AS TABLE never_deleted UNION ALL VALUES (1, 2);
\else
CREATE VIEW compare.updates_only AS TABLE updates_only;
CREATE VIEW compare.archive AS TABLE archive;
CREATE VIEW compare.never_deleted AS TABLE never_deleted;
\endif
--- changes
INSERT INTO updates_only VALUES (3, 0);
UPDATE updates_only SET v = 1;
UPDATE updates_only SET id = 10 * id WHERE id > 1;
INSERT INTO archive VALUES (1, 1), (2, 1);
TRUNCATE archive;
INSERT INTO archive VALUES (1, 2);
INSERT INTO never_deleted VALUES (1, 1), (2, 1);
UPDATE never_deleted SET v = 2;
DELETE FROM never_deleted WHERE id = 1;
