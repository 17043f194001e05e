-- As under a subscription, only replica triggers fire. They see every change, in the source's order.
--- both
CREATE TABLE watched (id int PRIMARY KEY, v int);
CREATE TABLE other (id int PRIMARY KEY);
CREATE TABLE seen (n serial PRIMARY KEY, operation text, id int, v int, others bigint);
CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.seen (operation, id, v, others)
    VALUES (TG_OP, coalesce(NEW.id, OLD.id), NEW.v, (SELECT count(*) FROM public.other));
    RETURN NULL;
END $$;
CREATE TRIGGER see AFTER INSERT OR UPDATE OR DELETE ON watched FOR EACH ROW EXECUTE FUNCTION see();
CREATE VIEW compare.watched AS TABLE watched;
--- source
CREATE PUBLICATION pub FOR TABLE watched, other;
CREATE VIEW compare.seen AS TABLE seen;
--- target
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'an ordinary trigger fired'; END $$;
CREATE TRIGGER refuse BEFORE INSERT OR UPDATE OR DELETE ON other FOR EACH ROW EXECUTE FUNCTION refuse();
CREATE RULE swallow AS ON INSERT TO other DO INSTEAD NOTHING;
ALTER TABLE watched ENABLE REPLICA TRIGGER see;
\if :copied
CREATE VIEW compare.seen AS
SELECT row_number() OVER (ORDER BY id, step), operation, id, v, id AS others
FROM generate_series(1, 100) id, LATERAL (VALUES (1, 'INSERT', 0), (2, 'UPDATE', 1), (3, 'UPDATE', 2), (4, 'DELETE', NULL)) s(step, operation, v)
WHERE step < 4 OR id % 2 = 0;
\else
CREATE VIEW compare.seen AS SELECT row_number() OVER (ORDER BY n), operation, id, v, others FROM seen;
\endif
--- changes
DO $$ BEGIN
    FOR n IN 1..100 LOOP
        INSERT INTO other VALUES (n);
        IF n % 3 = 0 THEN COMMIT; END IF;
        INSERT INTO watched VALUES (n, 0);
        UPDATE watched SET v = 1 WHERE id = n;
        UPDATE watched SET v = 2 WHERE id = n;
        DELETE FROM watched WHERE id = n AND n % 2 = 0;
        COMMIT;
    END LOOP;
END $$;
