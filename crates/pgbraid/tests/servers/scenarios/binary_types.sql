-- Every type that travels in binary keeps its extreme values, alone and in arrays of many rows.
--- both
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE TABLE keyed (
    id int PRIMARY KEY, a bool, b bytea, c "char", d name, e int8, f int2, g text, h oid, i json, j point, k cidr,
    l float4, m float8, n macaddr8, o money, p macaddr, q inet, r char(5), s varchar(9), t date, u time, v timestamp,
    w timestamptz, x timetz, y bit(3), z varbit, aa numeric, ab uuid, ac pg_lsn, ad jsonb, ae int4range, af tstzrange,
    ag daterange, ah int8range, ai positive);
CREATE TABLE keyless (LIKE keyed);
ALTER TABLE keyless REPLICA IDENTITY FULL;
--- changes
INSERT INTO keyed VALUES
    (1, true, '\x00ff5c0a', 'x', 'a name', -9223372036854775808, -32768, E'tab\t nl\n cr\r \\N \\. é 🧵', 4294967295,
     '{"b": 1,  "b": 2}', '(1e-300,-0)', '10.0.0.0/8', '-0', 'NaN', '08:00:2b:01:02:03:04:05', '-92233720368547758.08',
     '08:00:2b:01:02:03', '::1/64', 'ab', 'tail  ', '4713-01-01 BC', '24:00', 'infinity', '-infinity', '01:02:03+15:59',
     '101', '', 'NaN', '00000000-0000-0000-0000-000000000000', 'FFFFFFFF/FFFFFFFF', '[1.10, null]', 'empty', '(,)',
     '[2020-01-01,infinity]', '[1,9223372036854775807)', 1),
    (2, false, '', '', '', 0, 0, '', 0, 'null', '(0,0)', '::/0', '1e-45', '1.7976931348623157e308', NULL, 0, NULL,
     '10.1.2.3', '', '', '5874897-12-31', '00:00:00.000001', '294276-12-31 23:59:59.999999', '1883-11-18 12:00-05',
     '00:00-15:59', '000', '1', '1.000000000000000000000000000000', NULL, '0/0', '""', NULL, NULL, NULL, NULL, 2);
INSERT INTO keyed (id) VALUES (3);
INSERT INTO keyed SELECT (json_populate_record(original, json_build_object('id', id + 3 * copy))).*
FROM keyed original, generate_series(1, 150) copy;
INSERT INTO keyless SELECT * FROM keyed;
UPDATE keyed SET f = 7 WHERE id < 200;
UPDATE keyless SET f = 7 WHERE id < 200;
UPDATE keyed SET id = -id WHERE id = 1;
UPDATE keyless SET id = -id WHERE id = 1;
DELETE FROM keyed WHERE id > 400;
DELETE FROM keyless WHERE id > 400;
