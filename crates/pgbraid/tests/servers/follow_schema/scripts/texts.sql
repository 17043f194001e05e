-- psql sends the statements that `\;` joins as one string.
CREATE TABLE a (n int) \; INSERT INTO a VALUES (1) \; CREATE TABLE b (s text DEFAULT ';CREATE TABLE c ()') \;
  /* ALTER TABLE a ADD hidden int; */ ALTER TABLE a ADD m int \; UPDATE a SET m = 2;
BEGIN \; CREATE TABLE undone (n int) \; ROLLBACK \; CREATE TABLE done (n int);

BEGIN;
SAVEPOINT s;
ALTER TABLE t ADD released int;
RELEASE s;
INSERT INTO t VALUES (4, 4, 4);
SAVEPOINT s;
ALTER TABLE t DROP v;
ROLLBACK TO s;
UPDATE t SET v = -v;
COMMIT;

DO $$
BEGIN
  FOR i IN 1..3 LOOP
    EXECUTE format('CREATE TABLE month_%s (n int); INSERT INTO month_%1$s VALUES (%1$s); ALTER TABLE month_%1$s ADD m int', i);
  END LOOP;
  BEGIN
    DROP TABLE month_1;
    RAISE 'undone';
  EXCEPTION WHEN raise_exception THEN ALTER TABLE month_2 ADD "say ""so""" text;
  END;
END $$;
CREATE FUNCTION migrate() RETURNS void LANGUAGE sql AS 'CREATE INDEX ON a (n); DELETE FROM month_3; CREATE INDEX ON a (m)';
SELECT migrate();
CREATE FUNCTION atomic(n int) RETURNS int BEGIN ATOMIC SELECT 1; SELECT CASE n WHEN 1 THEN 2 END; END \; CREATE VIEW v AS SELECT atomic(1);

SET DateStyle = 'SQL, DMY';
SET TimeZone = 'Asia/Tokyo';
SET standard_conforming_strings = off;
CREATE TABLE local (at timestamptz DEFAULT '02/03/2021 04:05', s text DEFAULT 'it\'s;');
RESET ALL;

SET session_replication_role = replica;
CREATE TEMP TABLE a (hides int);
ALTER TABLE a ADD only_there int;
GRANT SELECT ON a, b TO PUBLIC;
DROP TABLE a, done;
