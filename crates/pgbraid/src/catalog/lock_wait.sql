-- The longest wait, of at least $2 seconds, of the daemon of subscription $1 for a lock that someone else holds.
--
-- The blocker is the session at the head of the queue: one that waits itself is only the next victim.
WITH RECURSIVE ours AS (
    SELECT pid
    FROM pg_stat_activity,
         substring(application_name FROM '^pgbraid (?:(?:tablesync )?writer \d+|copy|tablesync|schema|control) ') purpose
    WHERE datname = current_database() AND application_name = left(purpose || $1, 63)
), waiter AS (
    SELECT pid, waitstart, relation FROM pg_locks
    WHERE NOT granted AND pid IN (SELECT pid FROM ours)
      AND waitstart < now() - $2::float8 * interval '1 s'
), chain(waiter, pid) AS (
    SELECT pid, unnest(pg_blocking_pids(pid)) FROM waiter
    UNION SELECT waiter, unnest(pg_blocking_pids(pid)) FROM chain WHERE pid <> 0
)
SELECT round(extract(epoch FROM now() - w.waitstart))::int8 AS seconds,
       (SELECT min(relation::regclass::text) FROM pg_locks
        WHERE pid = w.pid AND (locktype = 'tuple' OR NOT granted)) AS table,
       nullif(c.pid, 0) AS blocker_pid, x.gid AS blocker_gid, coalesce(a.usename, x.owner) AS blocker_role,
       nullif(a.application_name, '') AS blocker_application, a.state AS blocker_state, a.query AS blocker_query,
       round(extract(epoch FROM now() - coalesce(a.xact_start, a.state_change, x.prepared)))::int8 AS blocker_seconds
FROM waiter w JOIN chain c ON c.waiter = w.pid
LEFT JOIN pg_stat_activity a ON a.pid = c.pid
LEFT JOIN LATERAL (
    SELECT x.* FROM pg_prepared_xacts x
    JOIN pg_locks own ON own.pid IS NULL AND own.transactionid = x.transaction
    JOIN pg_locks held ON held.virtualtransaction = own.virtualtransaction
    JOIN pg_locks wanted ON NOT wanted.granted AND (wanted.pid = w.pid OR wanted.pid IN (SELECT pid FROM chain))
     AND (wanted.locktype, wanted.database, wanted.relation, wanted.transactionid, wanted.classid, wanted.objid)
         IS NOT DISTINCT FROM (held.locktype, held.database, held.relation, held.transactionid, held.classid, held.objid)
    WHERE c.pid = 0 ORDER BY x.prepared LIMIT 1
) x ON true
WHERE c.pid NOT IN (SELECT pid FROM ours)
ORDER BY w.waitstart, cardinality(pg_blocking_pids(c.pid)) > 0, blocker_seconds DESC NULLS LAST
LIMIT 1
