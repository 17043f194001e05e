-- Keys that are equal although their bytes differ depend on each other.
--- both
CREATE SCHEMA extensions;
CREATE EXTENSION citext SCHEMA extensions;
CREATE TABLE scaled (id numeric PRIMARY KEY, v int);
CREATE TABLE caseless (id extensions.citext PRIMARY KEY, v int);
CREATE TABLE signed (id float8 PRIMARY KEY, v int);
CREATE TABLE padded (id bpchar PRIMARY KEY, v int);
CREATE TABLE lasting (id interval PRIMARY KEY, v int);
--- source
CREATE TABLE collated (id text PRIMARY KEY, v int);
INSERT INTO scaled VALUES (1.0, 0);
INSERT INTO caseless VALUES ('key', 0);
INSERT INTO signed VALUES (0, 0);
INSERT INTO padded VALUES ('a', 0);
INSERT INTO lasting VALUES ('1 day', 0);
--- target
SELECT EXISTS (SELECT FROM pg_collation WHERE collprovider = 'i' AND collname <> 'unicode') AS has_icu \gset
\if :has_icu
CREATE COLLATION folded (provider = icu, locale = '@colStrength=secondary', deterministic = false);
\else
CREATE COLLATION folded FROM "C";
\endif
CREATE TABLE collated (id text COLLATE folded PRIMARY KEY, v int);
--- changes
DO $$ BEGIN
    FOR n IN 1..100 LOOP
        DELETE FROM scaled;
        DELETE FROM caseless;
        DELETE FROM collated;
        UPDATE signed SET id = -id, v = n;
        COMMIT;
        INSERT INTO scaled VALUES (round(1, n % 7), n);
        INSERT INTO caseless VALUES ((ARRAY['key', 'KEY', 'Key'])[1 + n % 3], n);
        INSERT INTO collated TABLE caseless;
        UPDATE padded SET id = rpad('a', 1 + n % 3), v = n;
        UPDATE lasting SET id = (ARRAY['1 day', '24:00'])[1 + n % 2]::interval, v = n;
        COMMIT;
    END LOOP;
END $$;
UPDATE scaled SET id = 1.00000000;
UPDATE caseless SET id = 'kEy';
