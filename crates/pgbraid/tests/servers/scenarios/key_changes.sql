-- Chains, swaps and reuse of keys, and an identity that is not the primary key.
--- both
CREATE TABLE t (id int PRIMARY KEY, v int);
CREATE TABLE pair (a int, b text, v int, PRIMARY KEY (b, a));
CREATE TABLE by_index (id int PRIMARY KEY, handle text NOT NULL UNIQUE);
ALTER TABLE by_index REPLICA IDENTITY USING INDEX by_index_handle_key;
CREATE TABLE log (line text);
--- source
CREATE TABLE unindexed (id int PRIMARY KEY, v int);
INSERT INTO t SELECT n, n FROM generate_series(1, 200) n;
INSERT INTO unindexed TABLE t;
INSERT INTO pair SELECT n % 10, n / 10, n FROM generate_series(0, 99) n;
INSERT INTO by_index SELECT n, 'h' || n FROM generate_series(1, 50) n;
--- target
CREATE TABLE unindexed (id int, v int);
--- changes
DO $$ BEGIN
    FOR n IN 1..199 LOOP
        UPDATE t SET id = 0 WHERE id = n;
        UPDATE t SET id = n WHERE id = n + 1;
        UPDATE t SET id = n + 1, v = v + 1000 WHERE id = 0;
        INSERT INTO log VALUES ('same');
        IF n % 3 = 0 THEN COMMIT; END IF;
    END LOOP;
END $$;
INSERT INTO t VALUES (500, 1);
DELETE FROM t WHERE id = 500;
UPDATE t SET id = 500 WHERE id = 7;
INSERT INTO t VALUES (7, NULL);
UPDATE t SET id = -id;
UPDATE t SET id = -id - 1;
UPDATE pair SET a = a + 10 WHERE b < '5';
DELETE FROM pair WHERE a = 3;
UPDATE by_index SET id = -id;
UPDATE by_index SET id = 51 + id;
UPDATE by_index SET handle = 'renamed' WHERE id = 1;
UPDATE unindexed SET v = 0 WHERE id < 50;
UPDATE unindexed SET id = -id WHERE id % 9 = 0;
DELETE FROM unindexed WHERE id > 150;
