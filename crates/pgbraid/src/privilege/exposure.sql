-- The code that a statement on the table `c` could run, and who could have put it there. It is a lateral
-- subquery that reads only catalogs. It lists no code where the condition in the last join holds.
--
-- Whatever is not known to be harmless counts as code. The function pgbraid.fingerprint holds a copy of this
-- text, so a change to it needs a new version of the state.
SELECT family.oids, owners.are_trusted, code.list AS code,
       hashtextextended(concat_ws(' ', c.relnamespace::regnamespace, c.relname, c.relowner,
         ARRAY(SELECT (attnum, attname, atttypid, atttypmod, attgenerated) FROM pg_attribute
               WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
         CASE WHEN NOT owners.are_trusted THEN concat(family.oids, code.list) END) COLLATE "C", 0) AS fingerprint,
       owners.oids AS owners
FROM (
  WITH RECURSIVE tree(oid) AS (
    SELECT c.oid
    UNION ALL
    SELECT i.inhrelid FROM tree JOIN pg_inherits i ON i.inhparent = tree.oid WHERE c.relkind = 'p')
  SELECT array_agg(oid ORDER BY oid) AS oids,
         array_agg(oid) || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid) WHERE c.relispartition) AS with_parents
  FROM tree
) family
CROSS JOIN LATERAL (
  SELECT array_agg(DISTINCT relowner) AS oids, bool_and(pg_has_role(relowner, current_user, 'MEMBER')) AS are_trusted
  FROM pg_class WHERE oid = ANY (family.with_parents)
) owners
CROSS JOIN LATERAL (
  SELECT CASE WHEN {omits_code} THEN '[]' ELSE (
    WITH RECURSIVE used_type(oid) AS (
      SELECT atttypid FROM pg_attribute WHERE attrelid = c.oid AND atttypid >= 16384
      UNION
      SELECT part FROM used_type JOIN pg_type t USING (oid), LATERAL (
        VALUES (t.typbasetype), (t.typelem)
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid
        UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) parts(part)
      WHERE part >= 16384
    ), attached(what, kind, default_of, tree) AS (
      -- A NULL expression tree means that the object always counts as code.
      SELECT format('the expression of column %I', a.attname), 'write', CASE a.attgenerated WHEN '' THEN a.attname END,
                   -- nextval (1574) is harmless only on a sequence that is named by a constant, and that the owner may use.
                   CASE WHEN d.adbin::text !~ ':funcid 1574 [^{]*\{(?!CONST :consttype 2205 )' AND NOT EXISTS (
                       SELECT FROM pg_depend JOIN pg_class s ON s.oid = refobjid
                       WHERE (classid, objid, refclassid) = ('pg_attrdef'::regclass, d.oid, 'pg_class'::regclass)
                         AND CASE s.relkind WHEN 'S' THEN NOT has_sequence_privilege(c.relowner, s.oid, 'USAGE, UPDATE') END)
                   THEN replace(d.adbin::text, ':funcid 1574 ', '') END
      FROM pg_attrdef d JOIN pg_attribute a ON a.attrelid = d.adrelid AND a.attnum = d.adnum WHERE d.adrelid = ANY (family.oids)
      UNION ALL
      SELECT format('constraint %I', conname), 'write', NULL, conbin::text FROM pg_constraint
      WHERE conrelid = ANY (family.oids) AND conbin IS NOT NULL
      UNION ALL
      SELECT format('index %s', indexrelid::regclass), 'plan', NULL, concat(indexprs, indpred) FROM pg_index
      WHERE indrelid = ANY (family.oids) AND (indexprs IS NOT NULL OR indpred IS NOT NULL)
      UNION ALL
      SELECT format('statistics object %I', stxname), 'plan', NULL, stxexprs::text FROM pg_statistic_ext
      WHERE stxrelid = ANY (family.oids) AND stxexprs IS NOT NULL
      UNION ALL
      SELECT 'the partition key', 'plan', NULL, partexprs::text FROM pg_partitioned_table
      WHERE partrelid = ANY (family.with_parents) AND partexprs IS NOT NULL
      UNION ALL
      SELECT format('rule %I', rulename), CASE ev_type WHEN '1' THEN 'plan' ELSE 'write' END, NULL, NULL FROM pg_rewrite
      WHERE ev_class = ANY (family.oids)
        AND (ev_type = '1' OR ev_enabled IN ('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::"char"))
      UNION ALL
      -- The triggers of a fence and of a group call pgbraid's own functions, but their conditions may call any.
      SELECT format('trigger %I', g.tgname), 'write', NULL,
             CASE WHEN p.pronamespace = to_regnamespace('pgbraid') AND (p.prosecdef OR pg_has_role(p.proowner, current_user, 'MEMBER'))
                  THEN concat(g.tgqual) END
      FROM pg_trigger g JOIN pg_proc p ON p.oid = g.tgfoid
      WHERE g.tgrelid = ANY (family.oids) AND NOT g.tgisinternal
        AND g.tgenabled IN ('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::"char")
      UNION ALL
      -- Locking the table does not keep the owner of a domain, composite type or range from adding code to the type.
      SELECT format('type %s', t.oid::regtype), 'type', NULL, NULL FROM used_type JOIN pg_type t USING (oid)
      WHERE t.typtype NOT IN ('b', 'e') AND NOT pg_has_role(t.typowner, current_user, 'MEMBER')
      UNION ALL
      SELECT format('the cast from text to %s', casttarget::regtype), 'type', NULL, ':funcid ' || castfunc
      FROM used_type JOIN pg_cast ON (castsource, casttarget) = ('text'::regtype, used_type.oid) AND castfunc <> 0
      UNION ALL
      -- Policies never run, since row_security is off.
      SELECT pg_describe_object(classid, objid, 0), 'plan', NULL, NULL FROM pg_depend
      WHERE refclassid = 'pg_class'::regclass AND refobjid = ANY (family.oids) AND deptype <> 'n'
        AND classid <> ALL ('{pg_attrdef, pg_class, pg_constraint, pg_policy, pg_publication_rel, pg_rewrite, pg_statistic_ext,
                              pg_trigger, pg_type}'::regclass[])
    )
    SELECT coalesce(jsonb_agg(DISTINCT jsonb_build_object('what', what, 'runs', kind, 'default_of', default_of)), '[]')
    FROM attached
    WHERE tree IS NULL OR EXISTS (
      SELECT FROM regexp_matches(tree, '\{([A-Z_]+)|:(funcid|opfuncid|opno|resulttype) (\d+)', 'g') hit,
           LATERAL (SELECT hit[3]::oid AS oid) named
      WHERE NOT coalesce(CASE coalesce(hit[2], 'node')
        WHEN 'node' THEN hit[1] ~ '^(VAR|CONST|(OP|FUNC|BOOL|SCALARARRAYOP|NULLIF|DISTINCT|ARRAYCOERCE|NAMEDARG|CASETEST)EXPR)$'
                      OR hit[1] ~ '^((ARRAY|CASE|COALESCE|COLLATE|MINMAX|ROW)(EXPR)?|(CASE)?WHEN|NULLTEST|BOOLEANTEST)$'
                      OR hit[1] ~ '^(RELABELTYPE|COERCEVIAIO|COERCETODOMAIN|SQLVALUEFUNCTION|SUBSCRIPTINGREF|FIELDSELECT)$'
        -- A cast to another type may check a domain's constraints.
        WHEN 'resulttype' THEN named.oid < 16384 OR named.oid IN (TABLE used_type)
        -- The planner may put an operator's negator or commutator in its place.
        WHEN 'opno' THEN (SELECT pg_has_role(oprowner, current_user, 'MEMBER') FROM pg_operator o WHERE o.oid = named.oid)
        ELSE named.oid = 0 OR (
          SELECT CASE WHEN p.pronamespace = to_regnamespace('pgbraid') THEN p.prosecdef
                      WHEN p.oid >= 16384 AND p.prolang <> (SELECT oid FROM pg_language WHERE lanname = 'c') THEN false
                      ELSE p.provolatile = 'i' OR p.proname ~ '^(random|gen_random_uuid|uuid_generate_v\w+|uuidv.)$'
                        OR p.proname ~ '^(now|\w+_timestamp|(timestamp|date|time)(tz)?(_\w+)?|timezone|extract|to_char|concat(_ws)?)$'
                        -- current_setting could read superuser-only settings, so only a group's triggers may call it.
                        OR (p.proname = 'current_setting' AND what LIKE 'trigger pgbraid\_%') END
          FROM pg_proc p WHERE p.oid = named.oid) END, false))
  ) END AS list
) code
