SELECT pg_catalog.set_config('search_path', '', false);
CREATE SCHEMA pgbraid;
CREATE FUNCTION pgbraid.miscount(found_rows bigint, wanted_rows bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE 'pgbraid found % rows where it expected %', found_rows, wanted_rows USING ERRCODE = 'PB001';
END $$;
CREATE FUNCTION pgbraid.record(pg_lsn, text, text, text, text) RETURNS void
    LANGUAGE sql
    AS $_$
    INSERT INTO pgbraid.conflict (subscription, commit_lsn, relation, operation, resolution, key)
    VALUES (pg_catalog.current_setting('pgbraid.subscription'), $1, $2, $3, $4, pg_catalog.left($5, 500))
$_$;
CREATE TABLE pgbraid.blocked (
    subscription text NOT NULL,
    lane text NOT NULL,
    since timestamp with time zone DEFAULT now() NOT NULL,
    commit_lsn pg_lsn,
    error text NOT NULL
);
CREATE TABLE pgbraid.conflict (
    subscription text NOT NULL,
    id bigint NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    commit_lsn pg_lsn NOT NULL,
    relation text NOT NULL,
    operation text NOT NULL,
    resolution text NOT NULL,
    key text NOT NULL,
    lost text,
    lost_at timestamp with time zone,
    lost_node text,
    kept text,
    kept_at timestamp with time zone,
    kept_node text
);
ALTER TABLE pgbraid.conflict ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME pgbraid.conflict_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE pgbraid.member (
    subscription text NOT NULL,
    source_oid bigint NOT NULL,
    schema_name text NOT NULL,
    table_name text NOT NULL,
    entries bigint[] NOT NULL,
    partial boolean NOT NULL,
    stage text NOT NULL,
    dirty boolean NOT NULL,
    start_lsn pg_lsn DEFAULT '0/0'::pg_lsn NOT NULL,
    left_lsn pg_lsn,
    resync boolean DEFAULT false NOT NULL,
    CONSTRAINT member_stage_check CHECK ((stage = ANY (ARRAY['waiting'::text, 'joining'::text, 'ready'::text])))
);
CREATE TABLE pgbraid.overtaken (
    subscription text NOT NULL,
    start_lsn pg_lsn NOT NULL,
    end_lsn pg_lsn NOT NULL
);
CREATE TABLE pgbraid.prepared (
    subscription text NOT NULL,
    xid bigint NOT NULL,
    source_gid text NOT NULL,
    target_gid text NOT NULL,
    commit_end pg_lsn
);
CREATE TABLE pgbraid.progress (
    subscription text NOT NULL,
    lane text NOT NULL,
    lsn pg_lsn NOT NULL,
    allowed pg_lsn DEFAULT '0/0'::pg_lsn NOT NULL,
    target text DEFAULT ''::text NOT NULL,
    walsender integer,
    epoch bigint DEFAULT 0 NOT NULL,
    CONSTRAINT progress_lane_check CHECK ((lane = ANY (ARRAY['main'::text, 'helper'::text])))
);
CREATE TABLE pgbraid.schema_step (
    subscription text NOT NULL,
    id integer NOT NULL,
    wave text NOT NULL,
    object text NOT NULL,
    sql text NOT NULL,
    owner_sql text NOT NULL,
    optional boolean NOT NULL
);
CREATE TABLE pgbraid.status (
    subscription text NOT NULL,
    reported_at timestamp with time zone NOT NULL,
    report jsonb NOT NULL
);
CREATE TABLE pgbraid.subscription (
    name text NOT NULL,
    token text NOT NULL,
    phase text NOT NULL,
    slot text NOT NULL,
    publications text[] NOT NULL,
    own_publication boolean NOT NULL,
    tables text[] NOT NULL,
    excluded_tables text[] NOT NULL,
    keyless text,
    append boolean NOT NULL,
    is_local_only boolean NOT NULL,
    peer text,
    source_system text NOT NULL,
    source_database bigint NOT NULL,
    source_timeline bigint NOT NULL,
    epoch bigint DEFAULT 0 NOT NULL,
    skip_lsn pg_lsn,
    two_phase_at pg_lsn,
    reverse_lsn pg_lsn,
    settings jsonb DEFAULT '{}'::jsonb NOT NULL,
    max_writers integer DEFAULT 8 NOT NULL,
    paused boolean DEFAULT false NOT NULL,
    hold_lsn pg_lsn,
    orders bigint DEFAULT 0 NOT NULL,
    CONSTRAINT subscription_phase_check CHECK ((phase = ANY (ARRAY['creating'::text, 'copying'::text, 'following'::text, 'switched'::text, 'retired'::text])))
);
CREATE TABLE pgbraid.version (
    version integer NOT NULL
);
CREATE TABLE pgbraid.witness (
    subscription text NOT NULL,
    xid bigint NOT NULL
);
INSERT INTO pgbraid.member (subscription, source_oid, schema_name, table_name, entries, partial, stage, dirty, start_lsn, left_lsn, resync) VALUES ('sub', {a_item}, 'public', 'item', '{{a_entry_item}}', false, 'ready', false, '{lsn}', NULL, false);
INSERT INTO pgbraid.member (subscription, source_oid, schema_name, table_name, entries, partial, stage, dirty, start_lsn, left_lsn, resync) VALUES ('sub', {a_tag}, 'public', 'tag', '{{a_entry_tag}}', false, 'ready', false, '{lsn}', NULL, false);
INSERT INTO pgbraid.prepared (subscription, xid, source_gid, target_gid, commit_end) VALUES ('sub', {xid}, 'order', 'pgbraid:sub:1379a8050c63d384:{xid}', NULL);
INSERT INTO pgbraid.progress (subscription, lane, lsn, allowed, target, walsender, epoch) VALUES ('sub', 'main', '{lsn}', '{lsn}', '{system}/00000001/{b_database}', 24292, 1);
INSERT INTO pgbraid.status (subscription, reported_at, report) VALUES ('sub', '2026-12-30 07:08:53.104841+00', '{"gain": null, "obeyed": 0, "source": null, "trouble": null, "writers": 4, "counters": {"bytes": 0, "empty": 0, "large": 0, "batches": 0, "changes": 0, "flushes": 0, "replays": 0, "streams": 0, "messages": 0, "prepared": 0, "collapsed": 0, "conflicts": 0, "demotions": 0, "overtakes": 0, "row_waits": 0, "overlapped": 0, "savepoints": 0, "idle_writes": 0, "order_waits": 0, "obstructions": 0, "speculations": 0, "transactions": 0, "bulk_messages": 0, "unsent_aborts": 0, "failed_speculations": 0}, "held_bytes": 0, "synchronous": false, "behind_since": null, "open_streams": 0, "spooled_bytes": 0, "demoted_tables": [], "prepared_transactions": 0}');
INSERT INTO pgbraid.subscription (name, token, phase, slot, publications, own_publication, tables, excluded_tables, keyless, append, is_local_only, peer, source_system, source_database, source_timeline, epoch, skip_lsn, two_phase_at, reverse_lsn, settings, max_writers, paused, hold_lsn, orders) VALUES ('sub', '1379a8050c63d384', 'following', 'sub', '{pub}', false, '{}', '{}', NULL, false, false, NULL, '{system}', {a_database}, 1, 0, NULL, '{lsn}', NULL, '{}', 8, false, NULL, 0);
INSERT INTO pgbraid.version (version) VALUES (1);
SELECT pg_catalog.setval('pgbraid.conflict_id_seq', 1, false);
ALTER TABLE ONLY pgbraid.blocked
    ADD CONSTRAINT blocked_pkey PRIMARY KEY (subscription, lane);
ALTER TABLE ONLY pgbraid.conflict
    ADD CONSTRAINT conflict_pkey PRIMARY KEY (subscription, id);
ALTER TABLE ONLY pgbraid.member
    ADD CONSTRAINT member_pkey PRIMARY KEY (subscription, source_oid);
ALTER TABLE ONLY pgbraid.overtaken
    ADD CONSTRAINT overtaken_pkey PRIMARY KEY (subscription, end_lsn, start_lsn);
ALTER TABLE ONLY pgbraid.prepared
    ADD CONSTRAINT prepared_pkey PRIMARY KEY (subscription, xid);
ALTER TABLE ONLY pgbraid.progress
    ADD CONSTRAINT progress_pkey PRIMARY KEY (subscription, lane);
ALTER TABLE ONLY pgbraid.schema_step
    ADD CONSTRAINT schema_step_pkey PRIMARY KEY (subscription, id);
ALTER TABLE ONLY pgbraid.status
    ADD CONSTRAINT status_pkey PRIMARY KEY (subscription);
ALTER TABLE ONLY pgbraid.subscription
    ADD CONSTRAINT subscription_pkey PRIMARY KEY (name);
ALTER TABLE ONLY pgbraid.version
    ADD CONSTRAINT version_pkey PRIMARY KEY (version);
ALTER TABLE ONLY pgbraid.witness
    ADD CONSTRAINT witness_pkey PRIMARY KEY (subscription, xid);
ALTER TABLE ONLY pgbraid.blocked
    ADD CONSTRAINT blocked_subscription_fkey FOREIGN KEY (subscription) REFERENCES pgbraid.subscription(name);
ALTER TABLE ONLY pgbraid.progress
    ADD CONSTRAINT progress_subscription_fkey FOREIGN KEY (subscription) REFERENCES pgbraid.subscription(name);
