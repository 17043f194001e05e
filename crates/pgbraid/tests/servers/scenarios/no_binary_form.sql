-- A type with no binary form travels as text, also inside an array, a composite type or a domain.
--- both
CREATE EXTENSION seg;
CREATE TYPE labelled AS (label text, span seg);
CREATE DOMAIN spans AS seg[];
CREATE TABLE in_array (id int PRIMARY KEY, v seg[]);
CREATE TABLE in_composite (id int PRIMARY KEY, v labelled);
CREATE TABLE nested (id int PRIMARY KEY, v labelled[], w spans, rights aclitem[]);
--- source
INSERT INTO in_array VALUES (1, '{1..2}');
--- changes
INSERT INTO in_array SELECT generate_series(2, 300), '{1..2,3}';
UPDATE in_array SET v = '{4..5}' WHERE id < 9;
INSERT INTO in_composite VALUES (1, ('a', '1..2'));
INSERT INTO nested VALUES (1, ARRAY[('a', '1..2')::labelled], '{3}', '{postgres=r/postgres}');
