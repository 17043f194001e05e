-- A row has 54 columns and 1.5 kB in its page, and a body of 8 kB in the TOAST table.
CREATE TABLE document (id int PRIMARY KEY, version int NOT NULL, summary text, body text);
ALTER TABLE document ALTER body SET STORAGE EXTERNAL;
SELECT format('ALTER TABLE document ADD field%s bigint DEFAULT %s', n, n) FROM generate_series(1, 50) n \gexec
INSERT INTO document
SELECT n, 0, repeat(md5(n::text), 32), repeat(md5(n::text), 256) FROM generate_series(1, :documents) n;
