-- The user's objects and their properties, without the tables in $1 and what depends on those. See `Fact` in the core.
WITH RECURSIVE {dependents}, object(classid, objid, relation, owner, acl, acl_kind, definition) AS (
    SELECT tableoid, oid, 0::oid, nspowner, nspacl, 'n', '' FROM pg_namespace WHERE oid >= 16384 OR nspname = 'public'
    UNION ALL
    SELECT tableoid, oid, 0, relowner, relacl, CASE relkind WHEN 'S' THEN 's' ELSE 'r' END, CASE WHEN relkind IN ('v', 'm') THEN
             concat(pg_get_viewdef(oid), ARRAY(SELECT it FROM unnest(reloptions) it WHERE relkind = 'v' ORDER BY 1)) ELSE '' END
    FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND relpersistence <> 't'
    UNION ALL
    SELECT 'pg_class'::regclass, indexrelid, indrelid, NULL, NULL, NULL, pg_get_indexdef(indexrelid) FROM pg_index WHERE indexrelid >= 16384 AND indisvalid
    UNION ALL
    SELECT tableoid, oid, conrelid, NULL, NULL, NULL, regexp_replace(pg_get_constraintdef(oid), ' NOT VALID$', '') FROM pg_constraint
    WHERE oid >= 16384 AND conrelid <> 0 AND contype NOT IN ('n', 't') AND conislocal AND conparentid = 0
    UNION ALL
    SELECT tableoid, oid, tgrelid, NULL, NULL, NULL, concat(pg_get_triggerdef(oid), ' ', tgenabled IN ('O', 'A')) FROM pg_trigger
    WHERE oid >= 16384 AND NOT tgisinternal AND NOT starts_with(tgfoid::regproc::text, 'pgbraid.')
    UNION ALL
    SELECT tableoid, oid, polrelid, NULL, NULL, NULL, concat_ws(' ', polcmd, polpermissive, pg_get_expr(polqual, polrelid), 'check',
             pg_get_expr(polwithcheck, polrelid), ARRAY(SELECT unnest(polroles)::regrole::text COLLATE "C" ORDER BY 1)) FROM pg_policy
    UNION ALL
    SELECT tableoid, oid, ev_class, NULL, NULL, NULL, pg_get_ruledef(oid) FROM pg_rewrite WHERE oid >= 16384 AND ev_type <> '1'
    UNION ALL
    SELECT tableoid, oid, 0, proowner, proacl, 'f', CASE prokind WHEN 'a' THEN '' ELSE pg_get_functiondef(oid) END FROM pg_proc WHERE oid >= 16384
    UNION ALL
    SELECT tableoid, oid, 0, typowner, typacl, 'T', concat_ws(' ', format_type(nullif(typbasetype, 0), typtypmod), typnotnull, pg_get_expr(typdefaultbin, 0),
             ARRAY(SELECT attname || ' ' || format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = typrelid AND NOT attisdropped ORDER BY attnum))
    FROM pg_type WHERE oid >= 16384 AND typisdefined AND NOT EXISTS (
        SELECT FROM pg_depend WHERE (classid, objid, deptype) = (pg_type.tableoid, pg_type.oid, 'i') OFFSET 0)
    UNION ALL
    SELECT tableoid, oid, 0, NULL, NULL, NULL, regexp_replace(pg_get_constraintdef(oid), ' NOT VALID$', '') FROM pg_constraint
    WHERE oid >= 16384 AND contypid <> 0 AND contype = 'c'
    UNION ALL SELECT tableoid, oid, stxrelid, stxowner, NULL, NULL, pg_get_statisticsobjdef(oid) FROM pg_statistic_ext
    UNION ALL SELECT tableoid, oid, 0, NULL, NULL, NULL, concat_ws(' ', evtevent, evtfoid::regproc, evtenabled <> 'D') FROM pg_event_trigger
              WHERE NOT starts_with(evtfoid::regproc::text, 'pgbraid.')
    UNION ALL SELECT tableoid, oid, 0, srvowner, srvacl, 'S', '' FROM pg_foreign_server
    UNION ALL SELECT tableoid, oid, 0, fdwowner, fdwacl, 'F', '' FROM pg_foreign_data_wrapper
    UNION ALL
    SELECT tableoid, oid, 0, owner, NULL, NULL, '' FROM (
        SELECT tableoid, oid, NULL::oid FROM pg_extension
        UNION ALL SELECT tableoid, oid, oprowner FROM pg_operator WHERE oprcode <> 0
        UNION ALL SELECT tableoid, oid, collowner FROM pg_collation WHERE collnamespace <> 'pg_catalog'::regnamespace
        UNION ALL SELECT tableoid, oid, conowner FROM pg_conversion
        UNION ALL SELECT tableoid, oid, opcowner FROM pg_opclass
        UNION ALL SELECT tableoid, oid, cfgowner FROM pg_ts_config
        UNION ALL SELECT tableoid, oid, dictowner FROM pg_ts_dict
        UNION ALL SELECT tableoid, oid, lanowner FROM pg_language
        UNION ALL SELECT tableoid, oid, NULL FROM pg_cast
        UNION ALL SELECT tableoid, oid, NULL FROM pg_transform
        UNION ALL SELECT tableoid, oid, NULL FROM pg_am
        UNION ALL SELECT 'pg_user_mapping'::regclass, umid, NULL FROM pg_user_mappings) plain(tableoid, oid, owner) WHERE oid >= 16384
), implied AS MATERIALIZED (
    -- What an extension or another object has made, and what is left out.
    SELECT classid, objid FROM pg_depend WHERE objid >= 16384 AND objsubid = 0 AND deptype IN ('e', 'i', 'P')
    UNION SELECT * FROM dependent
    UNION SELECT tableoid, oid FROM pg_class WHERE oid >= 16384 AND (relpersistence = 't' OR relkind = 't' OR relnamespace = to_regnamespace('pgbraid'))
), kept AS MATERIALIZED (
    SELECT o.*, type, identity, type || ' ' || identity AS subject,
           coalesce((SELECT type || ' ' || identity FROM pg_identify_object('pg_class'::regclass, relation, 0) WHERE relation <> 0), '') AS part_of,
           CASE acl_kind WHEN 'r' THEN 'TABLE' WHEN 'f' THEN 'ROUTINE' WHEN 'S' THEN 'FOREIGN SERVER' ELSE upper(replace(type, '-', ' ')) END AS grantable,
           -- A new database's schema public has another owner and grant before version 15.
           (type, identity) = ('schema', 'public') AND (owner = 'pg_database_owner'::regrole
             OR (owner = 10 AND current_setting('server_version_num')::int < 150000)) AS is_stock,
           type = 'sequence' AND EXISTS (SELECT FROM pg_depend d WHERE (d.classid, d.objid, deptype) = (o.classid, o.objid, 'a')) AS fills_column
    FROM object o, pg_identify_object(classid, objid, 0)
    WHERE NOT EXISTS (SELECT FROM implied i WHERE (i.classid, i.objid) = (o.classid, o.objid))
      AND NOT EXISTS (SELECT FROM implied i WHERE (i.classid, i.objid) = ('pg_class'::regclass::oid, o.relation))
      AND coalesce(schema, identity) !~ '^(pgbraid$|pg_(toast_)?temp)' AND identity !~ 'pg_temp(_\d+)?\.'
), attribute AS MATERIALIZED (
    SELECT a.*, k.subject AS whole, identity, owner, format('column %s.%I', identity, attname) AS subject
    FROM kept k JOIN pg_attribute a ON attrelid = objid AND attnum > 0 AND NOT attisdropped
    WHERE classid = 'pg_class'::regclass AND acl_kind = 'r'
), granted AS (
    SELECT subject, is_stock AND grantee = 0 AS is_stock, format('%s ON %s %s', privilege_type, grantable, identity) AS what, grantee, is_grantable
    FROM kept, aclexplode(coalesce(acl, acldefault(acl_kind::"char", owner))) WHERE grantee <> owner
    UNION
    SELECT subject, false, format('%s (%I) ON TABLE %s', privilege_type, attname, identity), grantee, is_grantable
    FROM attribute, aclexplode(attacl) WHERE grantee <> owner
)
-- A sequence that fills a column may have another name. The cutover finds it by that column.
SELECT subject, definition, part_of, fills_column AS is_optional,
       CASE type WHEN 'index' THEN definition || ';'
                 WHEN 'table constraint' THEN format('ALTER TABLE %s ADD CONSTRAINT %I %s;', relation::regclass,
                                                     (SELECT conname FROM pg_constraint WHERE oid = objid), pg_get_constraintdef(objid)) ELSE '' END AS fix
FROM kept
UNION ALL
SELECT 'owner of ' || subject, owner::regrole::text, subject, is_stock OR fills_column,
       format('ALTER %s %s OWNER TO %s;', upper(replace(replace(type, ' object', ''), '-', ' ')), identity, owner::regrole)
FROM kept WHERE owner IS NOT NULL
UNION ALL
-- pgbraid's role needs other privileges on each side. MAINTAIN is new in version 17.
SELECT format('grant of %s to %s', what, role), '', subject, is_stock OR role = quote_ident(current_user) OR starts_with(what, 'MAINTAIN '),
       format('GRANT %s TO %s%s;', what, role, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
FROM granted, LATERAL (SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END) named(role)
UNION ALL
SELECT format('revocation of %s on %s from PUBLIC', privilege, subject), '', subject, false,
       format('REVOKE %s ON %s %s FROM PUBLIC;', privilege, grantable, identity)
FROM kept, LATERAL (SELECT CASE acl_kind WHEN 'f' THEN 'EXECUTE' ELSE 'USAGE' END) it(privilege)
WHERE (acl_kind IN ('f', 'T') OR subject = 'schema public') AND acl IS NOT NULL
  AND NOT EXISTS (SELECT FROM aclexplode(acl) WHERE (grantee, privilege_type) = (0, privilege))
UNION ALL
SELECT DISTINCT format('default privilege %s for %s %s', privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, identity), '', '',
       pg_get_userbyid(grantee) = current_user OR privilege_type = 'MAINTAIN', ''
FROM pg_default_acl, aclexplode(defaclacl), pg_identify_object(tableoid, oid, 0) WHERE grantee <> defaclrole
UNION ALL
SELECT subject, CASE WHEN attcollation IN (0, 100) THEN '' ELSE attcollation::regcollation::text END, whole, false, '' FROM attribute
UNION ALL
SELECT 'NOT NULL of ' || subject, '', subject, false, format('ALTER TABLE %s ALTER %I SET NOT NULL;', identity, attname) FROM attribute WHERE attnotnull
UNION ALL
SELECT 'default of ' || subject, expression, subject, starts_with(expression, 'nextval('),
       CASE attgenerated WHEN '' THEN format('ALTER TABLE ONLY %s ALTER %I SET DEFAULT %s;', identity, attname, expression) ELSE '' END
FROM attribute JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum), pg_get_expr(adbin, adrelid) expression
WHERE NOT EXISTS (SELECT FROM dependent WHERE (classid, objid) = (d.tableoid, d.oid))
UNION ALL
SELECT format('%s of %s', property, subject), '', subject, false, format('ALTER TABLE %s %s ROW LEVEL SECURITY;', identity, verb)
FROM kept JOIN pg_class c ON (c.tableoid, c.oid) = (classid, objid),
     LATERAL (VALUES ('row security', 'ENABLE', relrowsecurity), ('forced row security', 'FORCE', relforcerowsecurity)) it(property, verb, holds)
WHERE holds
UNION ALL
SELECT format('label %L of %s', enumlabel, subject), '', subject, false, '' FROM kept JOIN pg_enum ON enumtypid = objid WHERE type = 'type'
UNION ALL
SELECT 'comment on ' || subject, quote_literal(description), subject, type = 'extension' OR subject = 'schema public', ''
FROM kept k JOIN pg_description d ON (classoid, objoid, objsubid) = (k.classid, k.objid, 0)
UNION ALL
SELECT 'comment on ' || subject, quote_literal(description), subject, false, ''
FROM attribute JOIN pg_description ON (classoid, objoid, objsubid) = ('pg_class'::regclass, attrelid, attnum)
