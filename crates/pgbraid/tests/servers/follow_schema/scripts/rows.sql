CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES t);
INSERT INTO child VALUES (1, 1), (2, 3);
ALTER TABLE t ADD at timestamptz NOT NULL DEFAULT now(), ADD port int DEFAULT inet_server_port();
ALTER TABLE t ADD token uuid DEFAULT gen_random_uuid() UNIQUE;
DELETE FROM t WHERE id = 2;
UPDATE t SET v = 10 WHERE id = 1;
ALTER TABLE t ADD n serial;
ALTER TABLE t ALTER id TYPE bigint, ALTER v TYPE float USING v + random();
ALTER TABLE t ADD twice float GENERATED ALWAYS AS (v * 2) STORED;

BEGIN;
CREATE TABLE sample AS SELECT i, random(), E'a\tb\\\n' AS text, NULL::int AS nothing, '\x00ff'::bytea, ARRAY[i] FROM generate_series(1, 50) i;
UPDATE sample SET nothing = 1 WHERE i = 1;
SELECT clock_timestamp() INTO moment;
COMMIT;
ALTER TABLE sample ADD CHECK (i > 1) NOT VALID;
ALTER TABLE sample ALTER i TYPE bigint;
CREATE TABLE no_columns AS SELECT FROM t;

CREATE TABLE event (at timestamptz, v int) PARTITION BY RANGE (at);
CREATE TABLE event_late PARTITION OF event FOR VALUES FROM (now()) TO (MAXVALUE);
CREATE TABLE event_rest PARTITION OF event DEFAULT;
INSERT INTO event VALUES (now(), 1), ('2000-01-01', 2);
ALTER TABLE event ADD r float DEFAULT random();
UPDATE event SET v = v + 1;

-- The table has no key for a while, and takes updates all along.
ALTER TABLE child DROP CONSTRAINT child_pkey;
UPDATE child SET id = id + 10;
ALTER TABLE child ADD PRIMARY KEY (id);
UPDATE child SET id = id + 10;

ALTER TABLE child SET UNLOGGED;
ALTER TABLE child ADD filled int;
UPDATE child SET parent = 1, filled = 1;
ALTER TABLE child ALTER filled SET NOT NULL;
ALTER TABLE child SET LOGGED;
BEGIN;
ALTER TABLE sample RENAME TO spare;
ALTER TABLE moment RENAME TO sample;
ALTER TABLE spare RENAME TO moment;
DELETE FROM moment WHERE i > 40;
COMMIT;
