-- The stream does not say which unique value a row gave up.
--- both
CREATE TABLE member (id int PRIMARY KEY, email text UNIQUE, is_chair bool NOT NULL DEFAULT false);
CREATE UNIQUE INDEX ON member (is_chair) WHERE is_chair;
CREATE UNIQUE INDEX ON member (lower(email));
CREATE TABLE booking (id int PRIMARY KEY, slot int4range, EXCLUDE USING gist (slot WITH &&));
--- source
INSERT INTO member SELECT n, 'm' || n, n = 1 FROM generate_series(1, 200) n;
INSERT INTO booking SELECT n, int4range(n, n + 1) FROM generate_series(1, 200) n;
--- changes
DO $$ DECLARE freed text; taken text; BEGIN
    FOR n IN 1..199 LOOP
        SELECT a.email, b.email INTO freed, taken FROM member a, member b WHERE a.id = n AND b.id = n + 1;
        UPDATE member SET email = NULL, is_chair = false WHERE id = n;
        UPDATE member SET email = upper(freed), is_chair = true WHERE id = n + 1;
        UPDATE member SET email = taken WHERE id = n;
        COMMIT;
        UPDATE booking SET slot = int4range(202 - n, 203 - n) WHERE id = 201 - n;
        COMMIT;
    END LOOP;
END $$;
DELETE FROM member WHERE id = 9;
INSERT INTO member VALUES (-9, 'm10');
