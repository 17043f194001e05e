-- The tables of the state, in its newest version. Every table has a replica identity, so a publication on the target does not break it.
CREATE TABLE pgbraid.version (version int PRIMARY KEY);

CREATE TABLE pgbraid.subscription (
    name text PRIMARY KEY,
    -- A random value that marks the objects which the subscription made on the source.
    token text NOT NULL,
    phase text NOT NULL CHECK (phase IN ('creating', 'copying', 'following', 'switched', 'retired')),
    slot text NOT NULL,
    publications text[] NOT NULL,
    own_publication boolean NOT NULL,
    tables text[] NOT NULL,
    excluded_tables text[] NOT NULL,
    keyless text,
    append boolean NOT NULL,
    -- The subscription takes only changes made on the source itself, and marks its own writes with replication origins.
    is_local_only boolean NOT NULL,
    -- For a link of a group, the node that the subscription reads from.
    peer text,
    source_system text NOT NULL,
    source_database bigint NOT NULL,
    source_timeline bigint NOT NULL,
    -- Raised by each daemon that takes the subscription over.
    epoch bigint NOT NULL DEFAULT 0,
    skip_lsn pg_lsn,
    -- Transactions that the source prepares from here on are prepared on the target.
    two_phase_at pg_lsn,
    -- After a cutover with --reverse, the LSN in this server's WAL at which the reverse subscription starts.
    reverse_lsn pg_lsn,
    -- The values from pgbraid set, and the most writers that it may ask for.
    settings jsonb NOT NULL DEFAULT '{}',
    max_writers int NOT NULL DEFAULT 8,
    paused boolean NOT NULL DEFAULT false,
    -- Apply stops exactly here, for as long as some session has the subscription's hold lock.
    hold_lsn pg_lsn,
    -- The version of the user's requests. Raised by each request that the daemon must acknowledge.
    orders bigint NOT NULL DEFAULT 0,
    -- The quoted names of the tables whose differences the user has accepted.
    accepted text[] NOT NULL DEFAULT '{}'
);

-- The daemon's last report. No applied change depends on it.
CREATE TABLE pgbraid.status (
    subscription text PRIMARY KEY,
    reported_at timestamptz NOT NULL,
    report jsonb NOT NULL
);

-- One row for the apply slot ('main'), and one for the tablesync slot ('helper') while new tables catch up.
CREATE TABLE pgbraid.progress (
    subscription text NOT NULL REFERENCES pgbraid.subscription,
    -- It has no CHECK, which the server would parse again at each commit.
    lane text NOT NULL,
    -- Every source transaction that commits before this is applied.
    lsn pg_lsn NOT NULL,
    -- As a synchronous standby, pgbraid confirms WAL up to here if it holds nothing for the target.
    allowed pg_lsn NOT NULL DEFAULT '0/0',
    -- The target's cluster, timeline and database. If they change, the walsender below is forgotten.
    target text NOT NULL DEFAULT '',
    -- The PID of the last stream's walsender. If its daemon has frozen, the next daemon must terminate it.
    walsender int,
    -- Raised for each new set of writers.
    epoch bigint NOT NULL DEFAULT 0,
    -- No transaction with changes for the target commits between here and lsn.
    quiet_from pg_lsn NOT NULL,
    -- The last commit that was passed, with its time in microseconds. A source that was restored lacks it.
    last_commit_lsn pg_lsn,
    last_commit_time bigint,
    -- The source's start time when its WAL was last compared with the three columns above.
    source_started text NOT NULL DEFAULT '',
    -- The stream has to start at resume_from, before lsn, to get a prepared transaction that commits before resume_until.
    resume_from pg_lsn,
    resume_until pg_lsn
);
-- The index is not unique. A uniqueness check would visit each old version of the row that a long snapshot keeps.
CREATE INDEX progress_key ON pgbraid.progress (subscription, lane);
ALTER TABLE pgbraid.progress REPLICA IDENTITY FULL;

-- Under relaxed commit order, the source transactions that commit in these LSN ranges are applied too.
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
    -- Set just before COMMIT PREPARED: the LSN to which progress then advances.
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
    relation text,
    sqlstate text,
    PRIMARY KEY (subscription, lane)
);

CREATE TABLE pgbraid.member (
    subscription text,
    source_oid bigint,
    schema_name text NOT NULL,
    table_name text NOT NULL,
    -- The OIDs of the catalog rows that publish the table.
    entries bigint[] NOT NULL,
    -- Some kind of change is not published.
    partial boolean NOT NULL,
    stage text NOT NULL CHECK (stage IN ('waiting', 'joining', 'ready')),
    start_lsn pg_lsn NOT NULL DEFAULT '0/0',
    -- Where the table was seen to be no longer published.
    left_lsn pg_lsn,
    -- The table on the target. pg_dump writes a regclass as a name, so a restore finds the new OID.
    target regclass,
    -- The row filters differ between inserts, updates and deletes.
    uneven_filters boolean NOT NULL DEFAULT false,
    -- The kinds of change, row filters and columns that were last seen published.
    sends text[] NOT NULL DEFAULT '{}',
    -- If a copy is due, what it does with the rows that the target holds.
    copy text CHECK (copy IN ('fresh', 'merge', 'keep', 'replace')),
    -- The copy that the user has requested, until the daemon starts it.
    resync text CHECK (resync IN ('keep', 'replace')),
    -- The transactions that have committed parts of an unfinished copy.
    loads bigint[] NOT NULL DEFAULT '{}',
    -- The number of rows that may exist only on the target, as a merge found it. The merge waits for the user's decision.
    extra_rows bigint,
    -- The row filter of the last copy, or false if it is not known. The rows outside it are not pgbraid's.
    filter text NOT NULL DEFAULT 'true',
    -- The changes that the stream does not carry, until a comparison has found the table equal.
    suspicion jsonb,
    -- The last such comparison covered all that the source had committed before this.
    compared_lsn pg_lsn NOT NULL DEFAULT '0/0',
    PRIMARY KEY (subscription, source_oid)
);

-- What each side's catalog said about a table at the last look. The row with the OID 0 has the catalog's fingerprint.
CREATE TABLE pgbraid.shape (
    subscription text,
    source_oid bigint,
    side text CHECK (side IN ('source', 'target')),
    hash bigint NOT NULL,
    partitions bigint[] NOT NULL,
    shape json NOT NULL,
    PRIMARY KEY (subscription, source_oid, side)
);

-- A row for each subscription that has --follow-schema. A transaction with DDL locks it until its commit.
CREATE TABLE pgbraid.ddl (
    subscription text PRIMARY KEY,
    -- The commands that commit from here on are followed.
    since pg_lsn NOT NULL,
    -- The fingerprint of the source's key.
    key bigint NOT NULL,
    -- The value of the source's pgbraid.ddl_position before the first copy's snapshot.
    position bigint NOT NULL,
    -- The last transaction with DDL that was applied, and its ID on the source.
    last_commit pg_lsn NOT NULL DEFAULT '0/0',
    last_xid bigint,
    -- The LSNs of the commands that the user has said to skip.
    skipped pg_lsn[] NOT NULL DEFAULT '{}',
    -- The changes of types that a transaction on the source may have begun before.
    altered_types jsonb NOT NULL DEFAULT '[]'
);

-- The large objects, by OID, and the tables, by quoted name, that pgbraid has filled outside the stream. Only these may
-- be overwritten or deleted.
CREATE TABLE pgbraid.carried (
    subscription text,
    object text COLLATE "C",
    -- What shows that nobody else has written to it since: a large object's hash, or the transactions that have written a
    -- table's rows. It is null if a fence does that.
    proof text,
    PRIMARY KEY (subscription, object)
);

-- The objects that are still to be created: the schema under --copy-schema, or indexes that were dropped for the copy.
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
    -- Whether the step may run code that a user wrote.
    runs_as_owner boolean NOT NULL DEFAULT false,
    -- Whether the object gives its owner's privileges to its users, and so must not have another owner.
    lends_privileges boolean NOT NULL DEFAULT false,
    -- The steps that must come first, because this step would otherwise give too much access.
    needs int[] NOT NULL DEFAULT '{}',
    -- Why the step failed. It then waits for pgbraid schema --retry.
    left_out text,
    -- While this is false, the step waits for pgbraid schema --confirm.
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
    -- In a group: the row that arrived and lost, and the later row that stays. A delete has no row.
    lost text,
    lost_at timestamptz,
    lost_node text,
    kept text,
    kept_at timestamptz,
    kept_node text,
    PRIMARY KEY (subscription, id)
);
