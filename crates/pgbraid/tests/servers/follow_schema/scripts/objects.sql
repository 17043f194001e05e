CREATE SCHEMA shop;
SET search_path = shop, public;
CREATE EXTENSION pg_trgm WITH SCHEMA public;
CREATE TYPE stage AS ENUM ('new', 'paid');
CREATE DOMAIN price AS numeric(9, 2) CHECK (VALUE >= 0);
CREATE TYPE place AS (town text);
CREATE SEQUENCE ticket START 100;
CREATE TABLE sale (id int GENERATED ALWAYS AS IDENTITY, day date, stage stage, price price, place place, note text,
                   ticket int DEFAULT nextval('ticket'), t int REFERENCES t, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
CREATE TABLE sale_old PARTITION OF sale FOR VALUES FROM (MINVALUE) TO ('2020-01-01');
CREATE TABLE sale_new (LIKE sale INCLUDING CONSTRAINTS);
ALTER TABLE sale ATTACH PARTITION sale_new FOR VALUES FROM ('2020-01-01') TO (MAXVALUE);
INSERT INTO sale (day, stage, price, place, t) VALUES ('2019-01-01', 'new', 1, '(a)', 1), ('2021-01-01', 'paid', 2, '(b)', 2);

ALTER TYPE stage ADD VALUE 'sent';
ALTER TYPE stage RENAME VALUE 'new' TO 'open';
ALTER TYPE place ADD ATTRIBUTE zip int;
UPDATE sale SET stage = 'sent', place.zip = 7 WHERE price = 2;
CREATE INDEX CONCURRENTLY words ON sale_new USING gin (note gin_trgm_ops);
CREATE INDEX CONCURRENTLY spare ON t (v);
DROP INDEX CONCURRENTLY spare;
REINDEX INDEX CONCURRENTLY words;
\set ON_ERROR_STOP off
CREATE UNIQUE INDEX CONCURRENTLY ON t ((v * 0));
\set ON_ERROR_STOP on
CREATE UNIQUE INDEX CONCURRENTLY ON t ((v * 1));
DROP INDEX t_expr_idx;
ALTER TABLE t ADD CONSTRAINT positive CHECK (v > 0) NOT VALID;
ALTER TABLE t VALIDATE CONSTRAINT positive;
CREATE STATISTICS pairs ON id, v FROM t;

CREATE VIEW paid AS SELECT id FROM sale WHERE stage = 'paid';
CREATE MATERIALIZED VIEW totals AS SELECT stage, sum(price) FROM sale LEFT JOIN t ON t.id = sale.t GROUP BY 1;
CREATE UNIQUE INDEX ON totals (stage);
CREATE TABLE audit (note text);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO shop.audit VALUES (tg_op); RETURN NULL; END $$;
CREATE TRIGGER audit AFTER INSERT OR UPDATE ON sale FOR EACH ROW EXECUTE FUNCTION audit();
UPDATE sale SET price = price + 10;
UPDATE audit SET note = lower(note);
REFRESH MATERIALIZED VIEW CONCURRENTLY totals;

REFRESH MATERIALIZED VIEW pgbraid.ddl_key;

CREATE ROLE clerk;
GRANT USAGE ON SCHEMA shop TO clerk;
GRANT SELECT (id, day), INSERT ON sale TO clerk;
REVOKE INSERT ON sale FROM clerk;
ALTER DEFAULT PRIVILEGES IN SCHEMA shop GRANT SELECT ON TABLES TO clerk;
ALTER TABLE audit OWNER TO clerk;
ALTER TABLE sale ENABLE ROW LEVEL SECURITY;
CREATE POLICY recent ON sale TO clerk USING (day > '2020-01-01');
COMMENT ON COLUMN sale.day IS 'the day; it''s local';
ALTER SEQUENCE ticket INCREMENT 5;

ALTER TABLE sale DETACH PARTITION sale_old;
ALTER TABLE sale_old SET SCHEMA public;
ALTER TABLE sale_old RENAME TO archive;
UPDATE archive SET note = 'moved';
DROP VIEW paid;
CREATE UNLOGGED TABLE scratch (n int);
INSERT INTO scratch VALUES (1);
ALTER TABLE scratch SET LOGGED;
UPDATE scratch SET n = 2;
