-- From version 1 to 2.

-- Version 1 ignored the column `allowed` after the target's cluster, timeline or database had changed.
UPDATE pgbraid.progress SET allowed = lsn
WHERE target <> (SELECT concat_ws('/', system_identifier, left(pg_walfile_name(pg_current_wal_lsn()), 8), oid)
                 FROM pg_control_system(), pg_database WHERE datname = current_database());
ALTER TABLE pgbraid.progress
  ADD quiet_from pg_lsn, ADD last_commit_lsn pg_lsn, ADD last_commit_time bigint, ADD source_started text NOT NULL DEFAULT '',
  ADD resume_from pg_lsn, ADD resume_until pg_lsn, REPLICA IDENTITY FULL, DROP CONSTRAINT progress_pkey,
  DROP CONSTRAINT progress_lane_check;
CREATE INDEX progress_key ON pgbraid.progress (subscription, lane);
UPDATE pgbraid.progress SET quiet_from = lsn;
ALTER TABLE pgbraid.progress ALTER quiet_from SET NOT NULL;

ALTER TABLE pgbraid.blocked ADD relation text, ADD sqlstate text;

ALTER TABLE pgbraid.member RENAME resync TO wants_resync;
ALTER TABLE pgbraid.member
  ADD target regclass,
  ADD uneven_filters boolean NOT NULL DEFAULT false,
  ADD sends text[] NOT NULL DEFAULT '{}',
  ADD copy text CHECK (copy IN ('fresh', 'merge', 'keep', 'replace')),
  ADD resync text CHECK (resync IN ('keep', 'replace')),
  ADD loads bigint[] NOT NULL DEFAULT '{}',
  ADD extra_rows bigint,
  ADD filter text NOT NULL DEFAULT 'true',
    ADD suspicion jsonb,
    ADD compared_lsn pg_lsn NOT NULL DEFAULT '0/0';
-- A dirty table of the first copy was empty before it. Any other may hold rows that exist nowhere else.
UPDATE pgbraid.member m
SET target = (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
              WHERE (nspname, relname) = (schema_name::name, table_name::name) AND (stage <> 'waiting' OR dirty)),
    copy = CASE WHEN stage <> 'waiting' THEN NULL WHEN NOT dirty THEN 'fresh'
                WHEN s.phase = 'copying' AND NOT s.append THEN 'replace' ELSE 'merge' END,
    resync = CASE WHEN wants_resync THEN 'replace' END
FROM pgbraid.subscription s WHERE s.name = m.subscription;
ALTER TABLE pgbraid.member DROP dirty, DROP wants_resync;

ALTER TABLE pgbraid.schema_step
  ADD access_sql text NOT NULL DEFAULT '',
  ADD grantable text NOT NULL DEFAULT '',
  ADD owner text NOT NULL DEFAULT '',
  ADD schema_name text NOT NULL DEFAULT '',
  ADD runs_as_owner boolean NOT NULL DEFAULT false,
  ADD lends_privileges boolean NOT NULL DEFAULT false,
  ADD needs int[] NOT NULL DEFAULT '{}',
  ADD left_out text,
  ADD is_trusted boolean NOT NULL DEFAULT true;
UPDATE pgbraid.schema_step s
SET is_trusted = NOT EXISTS (
      SELECT FROM pg_roles r, pg_class c
      WHERE c.oid = 'pgbraid.schema_step'::regclass AND r.oid >= 16384 AND NOT pg_has_role(r.oid, c.relowner, 'MEMBER')
        AND has_schema_privilege(r.oid, 'pgbraid', 'USAGE') AND has_any_column_privilege(r.oid, c.oid, 'INSERT, UPDATE')),
    lends_privileges = object ~ '^(view|materialized view) ' OR (object ~ '^(function|procedure) ' AND sql LIKE '% SECURITY DEFINER%'),
    owner = coalesce((parse_ident(substring(owner_sql FROM ' OWNER TO ("(?:[^"]|"")+");$')))[1], ''),
    -- Version 1 dumped money in the source database's format, which is most likely the target's too.
    sql = CASE WHEN sql LIKE '%::money%' THEN 'SET LOCAL lc_monetary TO DEFAULT; ' || sql ELSE sql END;
-- Version 1 granted access to tables before it restricted their rows, and did not record which table a step is about.
UPDATE pgbraid.schema_step s
SET id = id + (SELECT max(id) FROM pgbraid.schema_step),
    needs = ARRAY(SELECT id FROM pgbraid.schema_step other
                  WHERE other.subscription = s.subscription
                    AND (other.object LIKE 'row security %' OR other.object LIKE 'policy %' AND other.sql LIKE '% AS RESTRICTIVE %'))
WHERE object ~ '^acl (TABLE|COLUMN) ';

ALTER TABLE pgbraid.subscription ADD accepted text[] NOT NULL DEFAULT '{}';
CREATE TABLE pgbraid.shape (
    subscription text,
    source_oid bigint,
    side text CHECK (side IN ('source', 'target')),
    hash bigint NOT NULL,
    partitions bigint[] NOT NULL,
    shape json NOT NULL,
    PRIMARY KEY (subscription, source_oid, side)
);
CREATE TABLE pgbraid.ddl (
    subscription text PRIMARY KEY,
    since pg_lsn NOT NULL,
    key bigint NOT NULL,
    position bigint NOT NULL,
    last_commit pg_lsn NOT NULL DEFAULT '0/0',
    last_xid bigint,
    skipped pg_lsn[] NOT NULL DEFAULT '{}',
    altered_types jsonb NOT NULL DEFAULT '[]'
);
CREATE TABLE pgbraid.carried (
    subscription text,
    object text COLLATE "C",
    proof text,
    PRIMARY KEY (subscription, object)
);
-- The roles that were granted the state need the new tables too.
DO $$
DECLARE command text;
BEGIN
    FOR command IN
        SELECT format('GRANT %s ON pgbraid.shape, pgbraid.ddl, pgbraid.carried TO %s', privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM pg_class, aclexplode(relacl) WHERE oid = 'pgbraid.member'::regclass AND grantee <> relowner
    LOOP
        EXECUTE command;
    END LOOP;
END $$;

DO $$ BEGIN
    IF to_regclass('pgbraid.node') IS NOT NULL THEN
        ALTER TABLE pgbraid.node ADD peer_keys jsonb NOT NULL DEFAULT '{}';
        UPDATE pgbraid.node SET peer_keys = (
            SELECT coalesce(jsonb_object_agg(reader, replace(gen_random_uuid()::text, '-', '')), '{}') FROM unnest(readers) reader);
    END IF;
END $$;
