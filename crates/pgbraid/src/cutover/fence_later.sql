-- Made by pgbraid cutover. While the gate is not open, it puts the fence on each table that is created or attached.
DECLARE
    tables oid[];
    name regclass;
BEGIN
    tables := ARRAY(
        WITH RECURSIVE named AS (
            SELECT objid, command_tag FROM pg_event_trigger_ddl_commands() WHERE object_type = 'table' AND schema_name !~ '^(pg_temp|pgbraid$)'
        ), later(oid) AS (
            SELECT objid FROM named WHERE {is_whole} AND command_tag <> 'ALTER TABLE'
            UNION
            SELECT inhrelid FROM named JOIN pg_inherits i ON objid IN (inhrelid, inhparent) JOIN pg_trigger ON (tgrelid, tgname) = (inhparent, {trigger})
            WHERE age(i.xmin) <= 0
            UNION
            SELECT inhrelid FROM later JOIN pg_inherits ON inhparent = later.oid)
        SELECT oid FROM later JOIN pg_class USING (oid)
        WHERE relkind IN ('r', 'p') AND NOT EXISTS (SELECT FROM pg_trigger WHERE (tgrelid, tgname) = (later.oid, {trigger})));
    IF cardinality(tables) = 0 THEN
        RETURN;
    END IF;
    -- Closing the fence waits for this transaction, and the cutover then finds the table.
    PERFORM pg_advisory_xact_lock_shared({lock});
    IF pg_sequence_last_value({gate}::regclass) = 1 THEN
        RETURN;
    END IF;
    FOREACH name IN ARRAY tables LOOP
        EXECUTE format('CREATE OR REPLACE TRIGGER %I BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %s FOR EACH STATEMENT EXECUTE FUNCTION %s()', {trigger}, name, {function});
        EXECUTE format('ALTER TABLE ONLY %s ENABLE ALWAYS TRIGGER %I', name, {trigger});
    END LOOP;
END
