SELECT pg_catalog.set_config('search_path', '', false);
CREATE SCHEMA pgbraid;
CREATE FUNCTION pgbraid.fence_11cbb7696fc024bb() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$-- Made by pgbraid cutover. The gate is 1 while it is open, and 4 when only the way back may write.
DECLARE
    gate int8;
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtextextended(E'pgbraid fence 11cbb7696fc024bb', 0));
    gate := pg_sequence_last_value(E'"pgbraid"."gate_11cbb7696fc024bb"'::regclass);
    IF gate = 1 OR (gate = 4 AND current_setting('pgbraid.subscription', true) = E'sub') THEN
        RETURN NULL;
    END IF;
    -- Its copies and repairs are known by the locks that they hold.
    IF gate = 4 AND current_setting('application_name') LIKE 'pgbraid %' THEN
        PERFORM FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory' AND objsubid = 1
            AND (classid::int8 << 32 | objid::int8) IN (
                hashtextextended('pgbraid helper crew ' || E'sub', 0), hashtextextended('pgbraid repair ' || E'sub', 0));
        IF FOUND THEN
            RETURN NULL;
        END IF;
    END IF;
    RAISE read_only_sql_transaction USING
        MESSAGE = format('cannot execute %s on %I.%I: pgbraid cutover has stopped writes here', TG_OP, TG_TABLE_SCHEMA, TG_TABLE_NAME),
        HINT = format('Write to the target of subscription "%s" once the cutover has finished.', E'sub');
END
$$;
COMMENT ON FUNCTION pgbraid.fence_11cbb7696fc024bb() IS 'Hands over to database {b_database} of cluster {system}';
CREATE SEQUENCE pgbraid.gate_11cbb7696fc024bb
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
COMMENT ON SEQUENCE pgbraid.gate_11cbb7696fc024bb IS 'The gate of pgbraid cutover for subscription sub';
SELECT pg_catalog.setval('pgbraid.gate_11cbb7696fc024bb', 2, true);
GRANT SELECT ON SEQUENCE pgbraid.gate_11cbb7696fc024bb TO PUBLIC;
CREATE TRIGGER pgbraid_fence_11cbb7696fc024bb BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON public.item FOR EACH STATEMENT EXECUTE FUNCTION pgbraid.fence_11cbb7696fc024bb();
ALTER TABLE public.item ENABLE ALWAYS TRIGGER pgbraid_fence_11cbb7696fc024bb;
CREATE TRIGGER pgbraid_fence_11cbb7696fc024bb BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON public.tag FOR EACH STATEMENT EXECUTE FUNCTION pgbraid.fence_11cbb7696fc024bb();
ALTER TABLE public.tag ENABLE ALWAYS TRIGGER pgbraid_fence_11cbb7696fc024bb;
