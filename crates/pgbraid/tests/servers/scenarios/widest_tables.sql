-- Old and new values together are more than the 1,664 entries that one select list can have.
--- both
SELECT format('CREATE TABLE wide_%s (%s)', width, string_agg(format('c%s int2', n), ', ')),
       format('ALTER TABLE wide_%s REPLICA IDENTITY FULL', width)
FROM unnest('{831, 1600}'::int[]) width, generate_series(1, width) n GROUP BY width \gexec
--- changes
INSERT INTO wide_831 (c1, c831) VALUES (1, 1), (1, 1), (2, 2), (3, NULL);
INSERT INTO wide_1600 (c1, c1600) VALUES (1, 1), (1, 1), (2, 2), (3, NULL);
UPDATE wide_831 SET c831 = 9 WHERE c1 < 3;
UPDATE wide_1600 SET c1600 = 9 WHERE c1 < 3;
DELETE FROM wide_831 WHERE c1 > 1;
DELETE FROM wide_1600 WHERE c1 > 1;
