-- A change to a parent leaves its children's rows alone, even where they have the same key.
--- both
CREATE TABLE parent (id int PRIMARY KEY, v text);
CREATE TABLE child (extra int, PRIMARY KEY (id)) INHERITS (parent);
CREATE TABLE emptied (id int);
CREATE TABLE spared () INHERITS (emptied);
--- source
INSERT INTO parent SELECT n, 'parent' FROM generate_series(1, 40) n;
INSERT INTO child SELECT n, 'child', n FROM generate_series(1, 40) n;
INSERT INTO emptied VALUES (1);
INSERT INTO spared VALUES (1);
--- changes
UPDATE ONLY parent SET v = 'one' WHERE id = 1;
UPDATE ONLY parent SET v = 'many' WHERE id > 10;
DELETE FROM ONLY parent WHERE id > 30;
UPDATE parent SET id = -id WHERE id = 5;
DELETE FROM parent WHERE id = 6;
TRUNCATE ONLY emptied;
