-- Any name works, including those that pgbraid's own statements use.
--- both
CREATE SCHEMA "a.b ""c""";
CREATE TABLE "a.b ""c""".U&"new\000Aline; 'é' \\ $1 %s {}" ("select" int PRIMARY KEY, "Mixed ""Case""" text, "$2" text, "a'b\" int);
CREATE TABLE given (u int PRIMARY KEY, t int, o0 int, n1 int, image text, twin int, rel int, at int, wanted bool);
CREATE TABLE t (LIKE given);
ALTER TABLE t REPLICA IDENTITY FULL;
CREATE TABLE sixty_three_bytes_long_sixty_three_bytes_long_sixty_three_bytes (id int PRIMARY KEY);
--- source
CREATE VIEW odd AS TABLE "a.b ""c""".U&"new\000Aline; 'é' \\ $1 %s {}";
INSERT INTO odd VALUES (0, 'copied');
--- changes
INSERT INTO odd SELECT n, 'a', 'b', n FROM generate_series(1, 300) n;
UPDATE odd SET "$2" = 'c', "select" = -"select" WHERE "select" < 50;
DELETE FROM odd WHERE "select" > 250;
INSERT INTO given SELECT n, n, n, n, 'i', n, n, n, true FROM generate_series(1, 300) n;
INSERT INTO t TABLE given;
UPDATE given SET t = 0 WHERE u < 50;
UPDATE t SET t = 0 WHERE u < 50;
DELETE FROM t WHERE u = 50;
INSERT INTO sixty_three_bytes_long_sixty_three_bytes_long_sixty_three_bytes VALUES (1);
TRUNCATE sixty_three_bytes_long_sixty_three_bytes_long_sixty_three_bytes;
INSERT INTO sixty_three_bytes_long_sixty_three_bytes_long_sixty_three_bytes VALUES (2);
