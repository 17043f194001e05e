-- Cascades arrive as rows and happen once. A truncate empties the listed tables and no others.
--- both
CREATE TABLE parent (id int PRIMARY KEY, boss int REFERENCES parent);
CREATE TABLE child (id serial PRIMARY KEY, parent int REFERENCES parent ON UPDATE CASCADE ON DELETE CASCADE);
CREATE TABLE lookup (id int PRIMARY KEY);
CREATE VIEW compare.parent AS TABLE parent;
CREATE VIEW compare.child AS TABLE child;
CREATE VIEW compare.lookup AS TABLE lookup;
--- source
INSERT INTO parent SELECT n, 1 FROM generate_series(1, 50) n;
INSERT INTO child (parent) SELECT id FROM parent;
INSERT INTO lookup VALUES (1), (2);
CREATE VIEW compare.local AS SELECT 1;
--- target
CREATE TABLE local (lookup int REFERENCES lookup ON DELETE CASCADE);
SET session_replication_role = replica;
INSERT INTO local VALUES (1);
CREATE VIEW compare.local AS TABLE local;
--- changes
DELETE FROM parent WHERE id > 40;
BEGIN;
INSERT INTO child (parent) VALUES (1);
TRUNCATE parent RESTART IDENTITY CASCADE;
INSERT INTO parent SELECT n, 500 FROM generate_series(1, 500) n;
INSERT INTO child (parent) SELECT id FROM parent;
COMMIT;
UPDATE parent SET id = -id WHERE id < 100;
DELETE FROM parent WHERE id BETWEEN 200 AND 300;
TRUNCATE lookup;
INSERT INTO lookup VALUES (1), (3);
BEGIN;
SAVEPOINT regret;
TRUNCATE child;
ROLLBACK TO regret;
INSERT INTO lookup VALUES (4);
COMMIT;
