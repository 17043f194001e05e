-- The triggers keep notes in a setting, which is rolled back with the command. They are sealed, because the session's
-- user can change any such setting.
CREATE FUNCTION pgbraid.ddl_store_notes(notes jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM set_config('pgbraid.notes', encode(pgbraid.ddl_seal(convert_to('notes' || notes::text, getdatabaseencoding())), 'hex') || notes::text, false);
END $$;

CREATE FUNCTION pgbraid.ddl_load_notes() RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
  stored text := current_setting('pgbraid.notes', true);
  statement text := concat(pg_backend_pid(), ' ', extract(epoch FROM statement_timestamp()));
  notes jsonb := CASE left(stored, 64) WHEN encode(pgbraid.ddl_seal(convert_to('notes' || substr(stored, 65), getdatabaseencoding())), 'hex')
                 THEN substr(stored, 65)::jsonb END;
BEGIN
  RETURN CASE WHEN notes ->> 'statement' = statement THEN notes ELSE jsonb_build_object('statement', statement, 'muted', 0) END;
END $$;

-- The last trigger sends the sealed message. The same function takes the notes at the other events.
--
-- The text of a command is the client's whole string, or the context if a function has run it. A string can have many
-- commands, so they are counted by their first word. A nested command has a longer context than the one around it.
CREATE FUNCTION pgbraid.ddl_send() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on SET DateStyle = ISO SET IntervalStyle = postgres
SET TimeZone = UTC SET extra_float_digits = 3 SET bytea_output = hex SET lc_monetary = 'C' SET quote_all_identifiers = off
SET jit = off SET plan_cache_mode = force_generic_plan SET client_min_messages = error AS $$
DECLARE
  caller text := current_setting('pgbraid.caller', true);
  contents text := current_setting('pgbraid.contents', true);
  verb text := split_part(tg_tag, ' ', 1);
  context text;
  command text;
  depth text;
  text_id text;
  notes jsonb;
  counts jsonb;
  facts json;
  failure text;
  is_sent bool;
  message bytea;
BEGIN
  PERFORM set_config('pgbraid.contents', '', true);
  GET DIAGNOSTICS context = PG_CONTEXT;
  -- No error may reach the application. If nothing can be sent, drift detection still notices changed rows.
  BEGIN
    -- pgbraid's own sessions switch the capture off. A cutover's fence belongs to this server alone.
    IF context ~ '\nPL/pgSQL function pgbraid\.fence_\w+_later\(\) line' OR current_setting('pgbraid.capture', true) = 'off' AND (
         SELECT rolreplication OR has_function_privilege(oid, 'pgbraid.ddl_restore_updates()', 'EXECUTE') FROM pg_roles WHERE rolname = session_user) THEN
      RETURN;
    END IF;
    -- The commands of an extension's script are left out, because the target runs its own script.
    notes := pgbraid.ddl_load_notes();
    IF tg_tag IN ('CREATE EXTENSION', 'ALTER EXTENSION') AND starts_with(tg_event, 'ddl_command') THEN
      notes := jsonb_set(notes, '{muted}', to_jsonb(greatest(0, (notes -> 'muted')::int + CASE tg_event WHEN 'ddl_command_start' THEN 1 ELSE -1 END)));
      PERFORM pgbraid.ddl_store_notes(notes);
    END IF;
    IF (notes -> 'muted')::int > 0 THEN
      RETURN;
    ELSIF tg_event = 'sql_drop' THEN
      PERFORM pgbraid.ddl_store_notes(notes || jsonb_build_object('dropped', pgbraid.ddl_dropped()));
      RETURN;
    ELSIF tg_event = 'table_rewrite' THEN
      PERFORM pgbraid.ddl_store_notes(notes || jsonb_build_object('rewritten', coalesce(notes -> 'rewritten', '{}')
        || jsonb_build_object(pg_event_trigger_table_rewrite_oid(), pg_event_trigger_table_rewrite_reason())));
      RETURN;
    END IF;

    context := CASE strpos(context, E'\n') WHEN 0 THEN NULL ELSE substr(context, strpos(context, E'\n') + 1) END;
    command := coalesce(context, current_query());
    depth := coalesce(cardinality(string_to_array(context, E'\n')), 0);
    text_id := coalesce(hashtextextended(context COLLATE "C", 0), 0);
    counts := CASE WHEN notes -> depth ->> 'text' = text_id THEN notes -> depth ELSE jsonb_build_object('text', text_id) END;
    counts := counts || jsonb_build_object(verb, coalesce((counts -> verb)::int, 0) + 1);
    notes := notes || jsonb_build_object(depth, counts);
    BEGIN
      PERFORM pgbraid.ddl_store_notes(notes || '{"muted": 1}');
      facts := pgbraid.ddl_facts(tg_tag, CASE verb WHEN 'ALTER' THEN notes ELSE notes - 'rewritten' END, command);
    EXCEPTION WHEN OTHERS THEN failure := SQLERRM;
    END;
    notes := notes - 'dropped' - CASE verb WHEN 'ALTER' THEN 'rewritten' ELSE '' END;

    IF facts IS NOT NULL OR failure IS NOT NULL THEN
      -- A text is sent once in each transaction.
      text_id := concat(pg_current_xact_id(), ' ', text_id);
      depth := CASE WHEN context IS NULL THEN 'sent query' ELSE 'sent context' END;
      is_sent := notes ->> depth = text_id;
      notes := notes || jsonb_build_object(depth, text_id);
      message := convert_to(json_build_object(
        'xid', pg_current_xact_id()::text::int8, 'tag', tg_tag, 'number', counts -> verb, 'caller', caller::json, 'session_role', session_user,
        'is_superuser', (SELECT rolsuper FROM pg_roles WHERE rolname = caller::json ->> 'role'),
        'is_nested', context IS NOT NULL, 'text', CASE WHEN is_sent IS NOT TRUE THEN command END,
        'bodies', ARRAY(SELECT prosrc FROM pg_proc WHERE prolang = (SELECT oid FROM pg_language WHERE lanname = 'sql')
                          AND proname = substring(context FROM '^SQL function "([^\n]*)" statement \d+')::name),
        'facts', facts, 'failure', failure,
        'contents', CASE WHEN tg_tag IN ({row_tags}) THEN contents::json ELSE '{}' END)::text, getdatabaseencoding());
      message := pgbraid.ddl_seal(message) || message;
      PERFORM setval('pgbraid.ddl_position', (pg_current_wal_insert_lsn() - '0/0')::int8) WHERE verb <> 'REFRESH';
    END IF;
    PERFORM pgbraid.ddl_store_notes(notes);
  EXCEPTION WHEN OTHERS THEN RETURN;
  END;
  -- Outside the block, sending costs no subtransaction. The empty message keeps a row that follows a released savepoint
  -- from being decoded before the command.
  IF message IS NOT NULL THEN
    PERFORM pg_logical_emit_message(true, 'pgbraid ddl', message), pg_logical_emit_message(true, 'pgbraid ddl', '');
  END IF;
END $$;
