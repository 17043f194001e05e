-- Under a deferrable key two rows briefly share a value, so the key does not say which row is meant.
--- both
CREATE TABLE seat (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED, guest text);
ALTER TABLE seat REPLICA IDENTITY FULL;
CREATE TABLE rank (id int PRIMARY KEY, place int UNIQUE DEFERRABLE);
--- source
INSERT INTO seat SELECT n, 'guest ' || n FROM generate_series(1, 300) n;
INSERT INTO rank SELECT n, n FROM generate_series(1, 300) n;
--- changes
UPDATE seat SET id = 3 - id WHERE id < 3;
UPDATE seat SET id = id + 1;
BEGIN;
INSERT INTO seat VALUES (5, 'newcomer');
UPDATE seat SET guest = guest || '!' WHERE id = 5;
DELETE FROM seat WHERE id = 5 AND guest <> 'newcomer!';
COMMIT;
UPDATE rank SET place = 301 - place;
UPDATE rank SET place = place + 1;
