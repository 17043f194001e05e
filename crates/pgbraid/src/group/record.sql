-- The state that a node has besides that of its links. It also has a table stamp_<oid> for each of the group's tables.
CREATE TABLE pgbraid.node (
    "group" text NOT NULL,
    name text PRIMARY KEY,
    standing text NOT NULL CHECK (standing IN ('founding', 'joining', 'member')),
    publications text[] NOT NULL,
    -- The node's slots hold all its own writes from this LSN on.
    born pg_lsn,
    -- For a founder, a digest of each table at that LSN.
    contents jsonb,
    -- For a node that has joined, the LSN of each other node up to which the copy holds that node's writes.
    inherited jsonb NOT NULL DEFAULT '{}',
    -- The nodes that this node has a slot for.
    readers text[] NOT NULL DEFAULT '{}',
    -- For each of them, the random number that names it in the messages about what this node has applied.
    peer_keys jsonb NOT NULL DEFAULT '{}'
);

CREATE TABLE pgbraid.stamped (
    relation bigint PRIMARY KEY,
    -- The OIDs of the catalog rows that publish the table. If none is left, the other nodes may have missed writes.
    entries bigint[] NOT NULL,
    since pg_lsn NOT NULL,
    -- The numbers of the key columns that the table's triggers stamp.
    key smallint[] NOT NULL
);

-- Delays applying a write until this node's clock has passed its time, so that a local write after it is always later.
CREATE FUNCTION pgbraid.await_clock(written timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF written > clock_timestamp() + interval '2 s' THEN
        RAISE 'the other node wrote it at %, which this node''s clock has not reached', written USING ERRCODE = 'PB002';
    END IF;
    WHILE written >= clock_timestamp() LOOP
        PERFORM pg_sleep_until(written);
    END LOOP;
    RETURN true;
END $$;
