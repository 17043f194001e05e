-- The tables of the state, in its newest version. Every table has a key, so a publication on the target does not break it.
CREATE TABLE pgbraid.version (version int PRIMARY KEY);

CREATE TABLE pgbraid.subscription (
    name text PRIMARY KEY,
    -- Marks what the subscription made on the source.
    token text NOT NULL,
    phase text NOT NULL CHECK (phase IN ('creating', 'copying', 'following', 'switched', 'retired')),
    slot text NOT NULL,
    publications text[] NOT NULL,
    own_publication boolean NOT NULL,
    tables text[] NOT NULL,
    excluded_tables text[] NOT NULL,
    keyless text,
    append boolean NOT NULL,
    -- It takes only changes made on the source itself, and marks its own with replication origins.
    is_local_only boolean NOT NULL,
    -- If it is a link of a group, the node that it reads.
    peer text,
    source_system text NOT NULL,
    source_database bigint NOT NULL,
    source_timeline bigint NOT NULL,
    -- Raised by each daemon that takes the subscription over.
    epoch bigint NOT NULL DEFAULT 0,
    skip_lsn pg_lsn,
    -- Transactions that the source prepares from here on are prepared on the target.
    two_phase_at pg_lsn,
    -- After a cutover with --reverse, the position in this server's WAL at which the way back starts.
    reverse_lsn pg_lsn,
    -- What pgbraid set has changed, and its cap on writers.
    settings jsonb NOT NULL DEFAULT '{}',
    max_writers int NOT NULL DEFAULT 8,
    paused boolean NOT NULL DEFAULT false,
    -- Apply stops exactly here, for as long as some session has the subscription's hold lock.
    hold_lsn pg_lsn,
    -- Raised by each order that the daemon is to acknowledge.
    orders bigint NOT NULL DEFAULT 0
);

-- The daemon's last report. Nothing depends on it but what people see.
CREATE TABLE pgbraid.status (
    subscription text PRIMARY KEY,
    reported_at timestamptz NOT NULL,
    report jsonb NOT NULL
);

-- One row for the subscription's slot, and one for its helper slot while tables join.
CREATE TABLE pgbraid.progress (
    subscription text REFERENCES pgbraid.subscription,
    lane text CHECK (lane IN ('main', 'helper')),
    -- Every source transaction that commits before this is applied.
    lsn pg_lsn NOT NULL,
    -- As a synchronous standby, pgbraid confirms WAL up to here if it holds nothing for the target.
    allowed pg_lsn NOT NULL DEFAULT '0/0',
    -- The target's cluster, timeline and database. On any other, the walsender below is unknown.
    target text NOT NULL DEFAULT '',
    -- The source's process that sent the last stream. A frozen daemon's must be ended.
    walsender int,
    -- Raised for each new set of writers.
    epoch bigint NOT NULL DEFAULT 0,
    -- No transaction with changes for the target commits between here and lsn.
    quiet_from pg_lsn NOT NULL,
    -- The last commit that was passed, with its time in microseconds. A source that was restored lacks it.
    last_commit_lsn pg_lsn,
    last_commit_time bigint,
    -- When the source had been started, the last time that its WAL was compared with the three columns above.
    source_started text NOT NULL DEFAULT '',
    PRIMARY KEY (subscription, lane)
);

-- Under relaxed commit order, the source transactions that commit in these stretches are applied too.
CREATE TABLE pgbraid.overtaken (
    subscription text,
    start_lsn pg_lsn,
    end_lsn pg_lsn,
    PRIMARY KEY (subscription, end_lsn, start_lsn)
);

-- The source's prepared transactions that progress has passed, and that have changes for the target.
CREATE TABLE pgbraid.prepared (
    subscription text,
    xid bigint,
    source_gid text NOT NULL,
    target_gid text NOT NULL,
    -- Set just before it is committed: the progress that its commit makes.
    commit_end pg_lsn,
    PRIMARY KEY (subscription, xid)
);

-- Written inside each prepared transaction, so a visible row proves that it has committed.
CREATE TABLE pgbraid.witness (
    subscription text,
    xid bigint,
    PRIMARY KEY (subscription, xid)
);

CREATE TABLE pgbraid.blocked (
    subscription text REFERENCES pgbraid.subscription,
    lane text,
    since timestamptz NOT NULL DEFAULT now(),
    commit_lsn pg_lsn,
    error text NOT NULL,
    PRIMARY KEY (subscription, lane)
);

CREATE TABLE pgbraid.member (
    subscription text,
    source_oid bigint,
    schema_name text NOT NULL,
    table_name text NOT NULL,
    entries bigint[] NOT NULL,
    partial boolean NOT NULL,
    stage text NOT NULL CHECK (stage IN ('waiting', 'joining', 'ready')),
    start_lsn pg_lsn NOT NULL DEFAULT '0/0',
    left_lsn pg_lsn,
    -- Its table on the target. A dump writes the name, so a restore finds the new OID.
    target regclass,
    -- The row filters differ between inserts, updates and deletes.
    uneven_filters boolean NOT NULL DEFAULT false,
    -- The kinds of change, row filters and columns that were last seen published.
    sends text[] NOT NULL DEFAULT '{}',
    -- What its next copy does with the rows that the target holds, if one is due.
    copy text CHECK (copy IN ('fresh', 'merge', 'keep', 'replace')),
    -- The copy that the user has asked for, until the daemon takes it up.
    resync text CHECK (resync IN ('keep', 'replace')),
    -- The transactions that have committed parts of an unfinished copy.
    loads bigint[] NOT NULL DEFAULT '{}',
    -- The rows that a merge found only on the target. It waits for the user to decide on them.
    extra_rows bigint,
    PRIMARY KEY (subscription, source_oid)
);

-- What the copy has still to create: the schema under --copy-schema, or indexes that were set aside.
CREATE TABLE pgbraid.schema_step (
    subscription text,
    id int,
    wave text NOT NULL,
    object text NOT NULL,
    sql text NOT NULL,
    owner_sql text NOT NULL,
    optional boolean NOT NULL,
    -- Takes PUBLIC's privileges away, in the transaction that creates the object.
    access_sql text NOT NULL DEFAULT '',
    -- The object as REVOKE names it, if default privileges apply to it.
    grantable text NOT NULL DEFAULT '',
    owner text NOT NULL DEFAULT '',
    schema_name text NOT NULL DEFAULT '',
    -- Whether it may run code that a user wrote.
    runs_as_owner boolean NOT NULL DEFAULT false,
    -- Whether the object gives its owner's privileges to its users, and so must not have another owner.
    lends_privileges boolean NOT NULL DEFAULT false,
    -- The steps without which it would widen access.
    needs int[] NOT NULL DEFAULT '{}',
    -- Why it failed. It then waits for pgbraid schema --retry.
    left_out text,
    -- While it is false, the step waits for pgbraid schema --confirm.
    is_trusted boolean NOT NULL DEFAULT true,
    PRIMARY KEY (subscription, id)
);

CREATE TABLE pgbraid.conflict (
    subscription text,
    id bigint GENERATED ALWAYS AS IDENTITY,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    commit_lsn pg_lsn NOT NULL,
    relation text NOT NULL,
    operation text NOT NULL,
    resolution text NOT NULL,
    key text NOT NULL,
    -- In a group, the row that arrived and the later one that stays. A delete has none.
    lost text,
    lost_at timestamptz,
    lost_node text,
    kept text,
    kept_at timestamptz,
    kept_node text,
    PRIMARY KEY (subscription, id)
);
