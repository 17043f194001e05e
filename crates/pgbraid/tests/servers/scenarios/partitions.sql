-- Partitions are published as themselves, whatever the target makes of each.
--- both
CREATE TABLE t (id int, region int, v text, PRIMARY KEY (id, region)) PARTITION BY LIST (region);
CREATE TABLE t_1 PARTITION OF t FOR VALUES IN (1);
CREATE TABLE t_2 (v text, region int NOT NULL, id int NOT NULL);
ALTER TABLE t ATTACH PARTITION t_2 FOR VALUES IN (2);
--- source
CREATE TABLE t_3 PARTITION OF t DEFAULT;
CREATE TABLE flat (n int, v text);
ALTER TABLE flat REPLICA IDENTITY FULL;
INSERT INTO t SELECT n, n % 4, 'first' FROM generate_series(1, 200) n;
INSERT INTO flat SELECT n % 20, 'first' FROM generate_series(1, 200) n;
--- target
CREATE TABLE t_3 PARTITION OF t DEFAULT PARTITION BY HASH (id);
CREATE TABLE t_3a PARTITION OF t_3 FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE t_3b PARTITION OF t_3 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE flat (n int, v text) PARTITION BY RANGE (n);
CREATE TABLE flat_low PARTITION OF flat FOR VALUES FROM (0) TO (10);
CREATE TABLE flat_high PARTITION OF flat DEFAULT;
--- changes
TRUNCATE t_1;
UPDATE t SET region = region + 1 WHERE id % 3 = 0;
UPDATE t SET id = -id, v = 'second' WHERE id < 100;
DELETE FROM t WHERE id > 180;
UPDATE flat SET n = 19 - n WHERE n % 3 = 0;
DELETE FROM flat WHERE ctid IN (SELECT min(ctid) FROM flat GROUP BY n);
TRUNCATE t_3;
INSERT INTO t SELECT n, n % 4, 'third' FROM generate_series(1000, 1400) n;
