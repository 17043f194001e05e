-- Describes tables, each together with its partitions: the one with the OID in $3, or if that is 0, the one
-- named by $1 (schemas) and $2 (names).
-- It reads only catalogs and locks no table, so it never waits for DDL.
SELECT json_build_array(wanted.place, json_build_object(
    'oid', c.oid::int8,
  'name', json_build_object('schema', n.nspname, 'table', c.relname),
    'kind', CASE WHEN family.has_foreign THEN 'f' ELSE c.relkind END,
    'unlogged', family.unlogged,
    'owned', pg_has_role(c.relowner, 'USAGE'),
    'columns', ARRAY(
        SELECT json_build_object(
            'name', a.attname, 'type_oid', a.atttypid::int8, 'base_oid', t.oid::int8, 'typmod', base.typmod,
            'base_type', format_type(t.oid, -1), 'stored_type', format_type(t.oid, base.typmod),
            'is_enum', t.typtype = 'e', 'scalar', t.typarray <> 0 AND t.typtype <> 'c' AND t.typcategory <> 'A',
            'not_null', a.attnotnull, 'generated', a.attgenerated <> '', 'always_identity', a.attidentity = 'a',
      'leaves', CASE WHEN t.oid < 10000 THEN '{}' ELSE {leaves} END)
        FROM pg_attribute a
        CROSS JOIN LATERAL (
            WITH RECURSIVE chain(oid, typmod, depth) AS (
                SELECT a.atttypid, a.atttypmod, 0
                UNION ALL
                SELECT d.typbasetype, d.typtypmod, depth + 1 FROM chain JOIN pg_type d USING (oid) WHERE d.typtype = 'd')
            SELECT * FROM chain ORDER BY depth DESC LIMIT 1) base
        JOIN pg_type t ON t.oid = base.oid
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
        ORDER BY a.attnum),
    'indexes', ARRAY(
        -- An index that exists only on partitions can find any row only if every partition has one like it.
        SELECT json_build_object(
            'constrains', constrains, 'identifies', identifies, 'primary', is_primary,
            'keys', CASE WHEN on_root OR count(DISTINCT indrelid) = family.leaves THEN keys ELSE '[]' END)
        FROM (
            SELECT i.indrelid, i.indrelid = c.oid AS on_root, i.indisunique OR i.indisexclusion AS constrains,
                   i.indisprimary AS is_primary,
                   i.indrelid = c.oid AND i.indisunique AND i.indimmediate AND usable AND i.indexprs IS NULL AS identifies,
                   (SELECT coalesce(jsonb_agg(jsonb_build_object(
                        'column', a.attname,
                        'operator', (SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
                                     FROM pg_operator WHERE oid = equality.oid),
                        'collation', CASE WHEN coll.oid IS NOT NULL
                                     THEN format('%s.%I', coll.collnamespace::regnamespace, coll.collname) END,
                        'plain', oc.opcnamespace = 'pg_catalog'::regnamespace AND coll.collisdeterministic IS NOT FALSE)
                        ORDER BY k), '[]')
                    FROM generate_series(0, i.indnkeyatts - 1) k
                    JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[k]
                    JOIN pg_opclass oc ON oc.oid = i.indclass[k]
                    -- Without LIMIT, the planner would read all of pg_amop for each index.
                    CROSS JOIN LATERAL (
                        SELECT amopopr AS oid FROM pg_amop
                        WHERE (amopfamily, amoplefttype, amoprighttype) = (oc.opcfamily, oc.opcintype, oc.opcintype)
                          AND amopstrategy = CASE am.amname WHEN 'btree' THEN 3 ELSE 1 END LIMIT 1) equality
                    LEFT JOIN pg_collation coll ON coll.oid = i.indcollation[k]
                    WHERE usable AND 0 <> ALL (i.indkey[0:k])) AS keys
            FROM pg_index i JOIN pg_class ic ON ic.oid = i.indexrelid JOIN pg_am am ON am.oid = ic.relam
            CROSS JOIN LATERAL (SELECT i.indisvalid AND i.indpred IS NULL AND am.amname IN ('btree', 'hash') AS usable) u
            WHERE i.indrelid = ANY (family.oids) AND (i.indrelid = c.oid OR NOT ic.relispartition)) i
        GROUP BY on_root, constrains, identifies, is_primary, keys
        ORDER BY on_root, constrains, identifies, is_primary, keys),
    'triggers', triggers.firing,
'stamped', 3 * cardinality(family.oids) = (
        SELECT count(*) FROM pg_trigger WHERE tgrelid = ANY (family.oids) AND tgname LIKE 'pgbraid\_stamp\_%' AND tgenabled = 'A'),
    'rules', ARRAY(
        SELECT rulename FROM pg_rewrite
        WHERE ev_class = c.oid AND (ev_enabled = 'A' OR (ev_enabled = 'R' AND role.is_replica)) ORDER BY 1),
    'needs_replica_role', triggers.role_dependent || ARRAY(
        SELECT format('rule %I', rulename) FROM pg_rewrite
        WHERE ev_class = c.oid AND ev_enabled IN ('O', 'R') AND NOT role.is_replica ORDER BY 1),
    'referenced_by', ARRAY(
        SELECT DISTINCT g.tgconstrrelid::int8 FROM pg_trigger g JOIN pg_constraint k ON k.oid = g.tgconstraint
        WHERE g.tgrelid = ANY (family.oids) AND k.confrelid = g.tgrelid AND g.tgconstrrelid <> ALL (family.oids) ORDER BY 1),
    'exposure', {exposure_json}
))
FROM unnest($1::name[], $2::name[], $3::oid[]) WITH ORDINALITY wanted(schema, name, oid, place)
JOIN pg_class c ON c.oid = coalesce(nullif(wanted.oid, 0), (
  SELECT named.oid FROM pg_class named JOIN pg_namespace n ON n.oid = relnamespace WHERE (nspname, relname) = (wanted.schema, wanted.name)))
JOIN pg_namespace n ON n.oid = c.relnamespace
CROSS JOIN LATERAL ({exposure} OFFSET 0) exposure
CROSS JOIN (SELECT current_setting('session_replication_role') = 'replica' AS is_replica) role
CROSS JOIN LATERAL (
    SELECT exposure.oids, count(*) FILTER (WHERE relkind = 'r') AS leaves,
         bool_or(relkind = 'r' AND relpersistence <> 'p') AS unlogged, bool_or(relkind = 'f') AS has_foreign
  FROM pg_class WHERE oid = ANY (exposure.oids)
) family
CROSS JOIN LATERAL (
    SELECT coalesce(jsonb_agg(DISTINCT jsonb_build_object('deferrable', g.tgdeferrable)) FILTER (WHERE fires), '[]') AS firing,
             coalesce(array_agg(DISTINCT what) FILTER (WHERE g.tgenabled IN ('O', 'R') AND NOT role.is_replica), '{}') AS role_dependent
    FROM pg_trigger g LEFT JOIN pg_constraint k ON k.oid = g.tgconstraint
    CROSS JOIN LATERAL (
        SELECT g.tgenabled = 'A' OR g.tgenabled = CASE WHEN role.is_replica THEN 'R' ELSE 'O' END::"char" AS fires,
               CASE k.contype WHEN 'f' THEN format('foreign key %I', k.conname) ELSE format('trigger %I', g.tgname) END AS what) t
    -- Ignore the triggers of deferrable unique constraints: they only check.
    WHERE g.tgrelid = ANY (family.oids) AND coalesce(k.contype NOT IN ('p', 'u', 'x'), true)
      -- Ignore a group's triggers: they read no table, and only a role that may use the schema pgbraid can name their
      -- function.
      AND NOT EXISTS (
          SELECT FROM pg_proc p JOIN pg_namespace s ON s.oid = p.pronamespace
          WHERE p.oid = g.tgfoid AND s.nspname = 'pgbraid' AND p.proname LIKE 'guard\_%')
      -- Ignore a cutover's fence: it reads no table and runs as its own owner. A WHEN clause would run as pgbraid.
      AND NOT (g.tgqual IS NULL AND EXISTS (
          SELECT FROM pg_proc p JOIN pg_namespace s ON s.oid = p.pronamespace
          WHERE p.oid = g.tgfoid AND s.nspname = 'pgbraid' AND p.proname LIKE 'fence\_%' AND p.prosecdef))
) triggers
