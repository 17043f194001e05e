CREATE TABLE counter (id int PRIMARY KEY, total bigint NOT NULL, changed_by int);
INSERT INTO counter SELECT n, 0 FROM generate_series(0, 10) n;
