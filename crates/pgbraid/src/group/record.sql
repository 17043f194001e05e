-- What a node of a group has beyond the state of its links. It also has a table stamp_<oid> for each of the group's tables.
CREATE TABLE pgbraid.node (
    "group" text NOT NULL,
    name text PRIMARY KEY,
    standing text NOT NULL CHECK (standing IN ('founding', 'joining', 'member')),
    publications text[] NOT NULL,
    -- Its slots hold every write of its own from here on.
    born pg_lsn,
    -- A digest of each table of a founder, at that position.
    contents jsonb,
    -- How far the copy of a node that has joined has each other node's writes.
    inherited jsonb NOT NULL DEFAULT '{}',
    -- The nodes that it has a slot for.
    readers text[] NOT NULL DEFAULT '{}'
);

CREATE TABLE pgbraid.stamped (
    relation bigint PRIMARY KEY,
    -- The catalog rows that publish it. If none is left, the other nodes may have missed writes.
    entries bigint[] NOT NULL,
    since pg_lsn NOT NULL,
    -- The numbers of the columns that its triggers stamp.
    key smallint[] NOT NULL
);

-- A write is not applied before its own time, so that a local write that follows it is always later.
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
