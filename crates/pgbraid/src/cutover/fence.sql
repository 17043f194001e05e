-- Made by pgbraid cutover. The gate is 1 while it is open, and 4 when only the reverse subscription may write.
DECLARE
    gate int8;
BEGIN
    PERFORM pg_advisory_xact_lock_shared({lock});
    gate := pg_sequence_last_value({gate}::regclass);
    IF gate = 1 OR (gate = 4 AND current_setting('pgbraid.subscription', true) = {name}) THEN
        RETURN NULL;
    END IF;
    -- The sessions that copy or repair tables for that subscription are recognised by their advisory locks.
    IF gate = 4 AND current_setting('application_name') LIKE 'pgbraid %' THEN
        PERFORM FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory' AND objsubid = 1
            AND (classid::int8 << 32 | objid::int8) IN (
                hashtextextended('pgbraid helper crew ' || {name}, 0), hashtextextended('pgbraid repair ' || {name}, 0));
        IF FOUND THEN
            RETURN NULL;
        END IF;
    END IF;
    RAISE read_only_sql_transaction USING
        MESSAGE = format('cannot execute %s on %I.%I: pgbraid cutover has stopped writes here', TG_OP, TG_TABLE_SCHEMA, TG_TABLE_NAME),
        HINT = format('Write to the target of subscription "%s" once the cutover has finished.', {name});
END
