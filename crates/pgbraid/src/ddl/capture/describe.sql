-- Whether an object is temporary or pgbraid's own, or belongs to this server alone.
CREATE FUNCTION pgbraid.ddl_is_local(kind text, schema_name text, identity text) RETURNS bool LANGUAGE sql IMMUTABLE
RETURN coalesce(lower(kind) ~ '^(publication|subscription|large object)' OR schema_name ~ '^(pg_temp(_\d+)?|pgbraid)$'
                OR identity ~ '^pgbraid$| on pgbraid\.|(^|[ (,])pg_temp(_\d+)?\.', false);

-- Whether an object, such as a function or a statistics object, goes with a temporary one when the session ends.
CREATE FUNCTION pgbraid.ddl_needs_temporary(class oid, object oid) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
  IF pg_my_temp_schema() = 0 OR class = 'pg_class'::regclass THEN
    RETURN false;
  END IF;
  RETURN EXISTS (
    WITH RECURSIVE needed(classid, objid) AS (
      SELECT class, object
      UNION
      SELECT refclassid, refobjid FROM needed, LATERAL (
        SELECT * FROM pg_depend d WHERE (d.classid, d.objid, d.objsubid) = (needed.classid, needed.objid, 0) OFFSET 0) d)
    SELECT FROM needed WHERE (classid, objid) = ('pg_namespace'::regclass, pg_my_temp_schema()));
END $$;

-- What the target needs to know about these tables. It reads only catalogs, and never a table's rows.
CREATE FUNCTION pgbraid.ddl_tables(tables oid[], created oid[], rewritten jsonb) RETURNS json[] LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(
    SELECT json_build_object(
      'oid', c.oid::int8, 'name', json_build_object('schema', nspname, 'table', relname),
      'is_partitioned', relkind = 'p', 'is_logged', relpersistence = 'p', 'is_created', c.oid = ANY (created),
      'rewrite_reason', rewritten -> c.oid::text, 'file', ARRAY[relfilenode::int8, reltoastrelid::int8],
      'bound', CASE WHEN age(c.xmin) <= 0 THEN pg_get_expr(relpartbound, 0) END,
      'options', coalesce(reloptions, '{}'), 'access_method', (SELECT amname FROM pg_am WHERE oid = relam),
      'columns', ARRAY(
        SELECT json_build_object(
          'number', attnum, 'name', attname, 'version', a.xmin::text::int8, 'is_recent', age(a.xmin) <= 0,
          'type_oid', atttypid::int8, 'type_name', format_type(atttypid, atttypmod), 'is_generated', attgenerated <> '',
          'collation', (SELECT nullif(attcollation, typcollation)::regcollation::text FROM pg_type WHERE oid = atttypid),
          'missing', array_to_string(attmissingval, ''),
          'default', (SELECT pg_get_expr(adbin, 0) FROM pg_attrdef
                      WHERE (adrelid, adnum) = (attrelid, attnum) AND attgenerated = '' AND age(a.xmin) <= 0))
        FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = ANY (tables) AND relkind IN ('r', 'p') AND relpersistence <> 't' ORDER BY c.oid);
END $$;

-- The facts about the command that is ending, or NULL if it is of no concern to a target.
CREATE FUNCTION pgbraid.ddl_facts(tag text, notes jsonb, command text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
  is_lasting bool;
  named oid[];
  created oid[];
  types oid[];
  involved oid[];
  altered oid[];
  identities json[];
  marker regtype;
  reader text;
BEGIN
  -- A grant on all tables of every schema is not meant to give the key away.
  FOR reader IN SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END FROM pg_class, aclexplode(relacl)
                WHERE tag = 'GRANT' AND oid = 'pgbraid.ddl_key'::regclass
                  AND (grantee = 0 OR NOT has_function_privilege(grantee, 'pgbraid.ddl_restore_updates()', 'EXECUTE')) LOOP
    EXECUTE format('REVOKE ALL ON pgbraid.ddl_key FROM %s CASCADE', reader);
  END LOOP;
  SELECT count(*) > 0, array_agg(coalesce(i.indrelid, c.oid)) FILTER (WHERE c.oid > 0 AND tag ~ 'TABLE|CREATE INDEX|SELECT INTO|CREATE SCHEMA'),
         array_agg(c.oid) FILTER (WHERE c.oid > 0 AND command_tag ~ '^(CREATE TABLE|SELECT INTO)'),
         array_agg(coalesce(c.reltype, objid)) FILTER (WHERE tag IN ('ALTER TYPE', 'ALTER DOMAIN'))
  INTO is_lasting, named, created, types
  FROM pg_event_trigger_ddl_commands()
  LEFT JOIN LATERAL (SELECT oid, reltype FROM pg_class WHERE classid = tableoid AND oid = objid LIMIT 1) c ON true
  LEFT JOIN LATERAL (SELECT indrelid FROM pg_index WHERE indexrelid = c.oid LIMIT 1) i ON true
  WHERE NOT pgbraid.ddl_is_local(object_type, schema_name, object_identity) AND NOT pgbraid.ddl_needs_temporary(classid, objid);
  IF tag = 'REINDEX' OR NOT (is_lasting OR tag = 'DROP OWNED' OR jsonb_array_length(notes -> 'dropped' -> 'named') > 0 IS TRUE) THEN
    RETURN NULL;
  END IF;

  involved := ARRAY(
    WITH RECURSIVE below(oid) AS (
      SELECT unnest(named) UNION SELECT inhrelid FROM below, LATERAL (SELECT inhrelid FROM pg_inherits WHERE inhparent = below.oid OFFSET 0) i)
    TABLE below);
  -- A table that the command has altered has a catalog row that is no older than this transaction.
  altered := ARRAY(
    WITH RECURSIVE using_type(oid) AS (
      SELECT unnest(types)
      UNION
      SELECT CASE classid WHEN 'pg_type'::regclass THEN objid ELSE (SELECT reltype FROM pg_class WHERE oid = objid) END
      FROM using_type, LATERAL (SELECT * FROM pg_depend WHERE (refclassid, refobjid) = ('pg_type'::regclass, using_type.oid) OFFSET 0) d
      WHERE classid IN ('pg_type'::regclass, 'pg_class'::regclass))
    SELECT (SELECT typrelid FROM pg_type WHERE oid = using_type.oid) FROM using_type
    UNION SELECT oid FROM pg_class c WHERE oid = ANY (involved) AND tag <> 'CREATE INDEX'
      AND (oid = ANY (named) OR age(xmin) <= 0 OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND age(xmin) <= 0))
    UNION SELECT jsonb_array_elements_text(notes -> 'dropped' -> 'altered')::oid);

  identities := pgbraid.ddl_keep_identity(CASE WHEN tag LIKE '% EXTENSION'
    THEN ARRAY(SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e' AND age(xmin) <= 0)
    WHEN types IS NULL THEN altered || CASE WHEN command ~* 'primary\s+key' THEN involved END END, command);
  FOR marker IN SELECT it FROM jsonb_array_elements_text(notes -> 'dropped' -> 'tables') oid, to_regtype('pgbraid.keyless_' || oid) it
                WHERE it IS NOT NULL LOOP
    EXECUTE format('DROP TYPE %s', marker);
  END LOOP;
  RETURN json_build_object(
    'tables', pgbraid.ddl_tables(altered, coalesce(created, '{}'), notes -> 'rewritten'), 'involved', involved::int8[],
    'types', coalesce(types::regtype[]::text[], '{}'), 'dropped', coalesce(notes -> 'dropped', '{}'), 'identities', identities,
    'index', (SELECT (SELECT relname FROM pg_class WHERE oid = objid) FROM pg_event_trigger_ddl_commands() WHERE tag = 'CREATE INDEX' LIMIT 1),
    'temporary', CASE WHEN pg_my_temp_schema() = 0 OR tag !~ '^(GRANT|REVOKE|CREATE TABLE)$' THEN '{}' ELSE ARRAY(
      SELECT (SELECT relname FROM pg_class WHERE oid = objid AND pg_table_is_visible(oid)) FROM pg_depend
      WHERE (refclassid, refobjid, classid) = ('pg_namespace'::regclass, pg_my_temp_schema(), 'pg_class'::regclass) EXCEPT SELECT NULL) END);
END $$;

-- The objects that the command has dropped: those that it names, all of them, the tables, and the tables that have lost a part.
CREATE FUNCTION pgbraid.ddl_dropped() RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    SELECT jsonb_build_object(
      'named', coalesce(jsonb_agg(object_identity) FILTER (WHERE original), '[]'),
      'all', coalesce(jsonb_agg(object_identity), '[]'),
      'tables', coalesce(jsonb_agg(objid::int8) FILTER (WHERE object_type = 'table'), '[]'),
      'altered', coalesce(jsonb_agg(DISTINCT owner::int8) FILTER (WHERE owner IS NOT NULL), '[]')
                 -- A dropped index does not name its table, and may have been its replica identity.
                 || CASE WHEN bool_or(object_type = 'index' AND original) THEN to_jsonb(ARRAY(
                      SELECT oid::int8 FROM pg_class c WHERE relreplident = 'i'
                        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisreplident))) ELSE '[]' END)
    FROM pg_event_trigger_dropped_objects(), LATERAL (
      SELECT CASE WHEN object_type IN ('table column', 'table constraint')
                  THEN to_regclass(format('%I.%I', address_names[1], address_names[2]))::oid END) part(owner)
    WHERE NOT is_temporary AND NOT pgbraid.ddl_is_local(object_type, schema_name, object_identity));
END $$;
