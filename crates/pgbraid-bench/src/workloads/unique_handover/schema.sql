-- Each team of four runners has one baton, which its first runner holds.
CREATE TABLE runner (id int PRIMARY KEY, baton int UNIQUE, legs int NOT NULL);
INSERT INTO runner
SELECT n, CASE WHEN n % 4 = 0 THEN n / 4 END, 0 FROM generate_series(0, 4 * :clients * :batons_each - 1) n;
