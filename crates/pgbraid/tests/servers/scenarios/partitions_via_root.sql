-- Changes arrive under the root's name, and the target may be divided otherwise or not at all.
--- source
CREATE TABLE t (id int PRIMARY KEY, v text, big text) PARTITION BY RANGE (id);
CREATE TABLE t_low (big text, gone int, v text, id int NOT NULL);
ALTER TABLE t_low DROP gone, ALTER big SET STORAGE EXTERNAL;
ALTER TABLE t ATTACH PARTITION t_low FOR VALUES FROM (MINVALUE) TO (100);
CREATE TABLE t_high PARTITION OF t DEFAULT PARTITION BY HASH (id);
CREATE TABLE t_even PARTITION OF t_high FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE t_odd PARTITION OF t_high FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE merged (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE merged_low PARTITION OF merged FOR VALUES FROM (0) TO (5);
CREATE TABLE merged_high PARTITION OF merged DEFAULT;
CREATE PUBLICATION roots FOR TABLE t, merged WITH (publish_via_partition_root);
INSERT INTO t SELECT n, 'first', repeat(md5(n::text), 100) FROM generate_series(1, 200) n;
INSERT INTO merged SELECT generate_series(1, 9);
--- target
CREATE TABLE t (id int, v text, big text) PARTITION BY LIST (v);
CREATE TABLE t_first PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN ('first');
CREATE TABLE t_other PARTITION OF t (PRIMARY KEY (id)) DEFAULT;
CREATE TABLE merged (id int PRIMARY KEY);
--- changes
UPDATE t SET v = 'second' WHERE id % 2 = 0;
UPDATE t SET id = id + 1000 WHERE id % 5 = 0;
UPDATE t SET id = -id WHERE id = 3;
DELETE FROM t WHERE id % 7 = 0;
TRUNCATE merged;
INSERT INTO merged VALUES (2), (7);
UPDATE merged SET id = 8 WHERE id = 2;
