-- An update leaves out the large values that it did not change, even in the key.
--- both
CREATE DOMAIN required AS text NOT NULL;
CREATE TABLE t (a text, id int PRIMARY KEY, b required, n int, c bytea);
ALTER TABLE t ALTER a SET STORAGE EXTERNAL, ALTER b SET STORAGE EXTERNAL, ALTER c SET STORAGE EXTERNAL;
CREATE TABLE whole (LIKE t INCLUDING STORAGE);
ALTER TABLE whole REPLICA IDENTITY FULL;
CREATE TABLE long_key (id text PRIMARY KEY, n int);
ALTER TABLE long_key ALTER id SET STORAGE EXTERNAL;
--- source
CREATE FUNCTION big(seed text) RETURNS text LANGUAGE sql AS $$ SELECT repeat(md5(seed), 75) $$;
INSERT INTO t SELECT big('a' || n), n, big('b' || n), 0, big('c' || n)::bytea FROM generate_series(1, 40) n;
INSERT INTO whole TABLE t;
INSERT INTO long_key SELECT big(n::text), n FROM generate_series(1, 20) n;
--- changes
SELECT format(statement, name) FROM unnest('{t,whole}'::text[]) name, unnest(ARRAY[
    $$UPDATE %s SET n = 1$$,
    $$UPDATE %s SET a = big('new a' || id) WHERE id %% 2 = 0$$,
    $$UPDATE %s SET b = big('new b' || id) WHERE id %% 3 = 0$$,
    $$UPDATE %s SET c = NULL WHERE id %% 5 = 0$$,
    $$UPDATE %s SET id = -id WHERE id < 20$$,
    $$UPDATE %s SET id = 20 + id WHERE id < 0$$,
    $$INSERT INTO %1$s VALUES (big('x'), 100, big('y'), 0, NULL); UPDATE %1$s SET id = 101 WHERE id = 100$$,
    $$UPDATE %1$s SET id = 0 WHERE id = 30; UPDATE %1$s SET id = 30, a = 'short' WHERE id = 31; UPDATE %1$s SET id = 31 WHERE id = 0$$,
    $$UPDATE %s SET n = 2 WHERE id > 10$$,
    $$DELETE FROM %s WHERE id %% 7 = 0$$]) statement \gexec
UPDATE long_key SET n = -n;
UPDATE long_key SET id = big('other') WHERE n = -1;
UPDATE long_key SET n = 0 WHERE n = -1;
DELETE FROM long_key WHERE n < -15;
