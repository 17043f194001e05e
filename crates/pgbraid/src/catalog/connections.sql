-- Each limit on this role's connections, and how much of it is used by sessions other than those of subscription $1.
-- The backend_type of another role's session may be hidden, so the counts can be a little high.
WITH me AS (
    SELECT oid, rolsuper, rolconnlimit FROM pg_roles WHERE rolname = session_user
), others AS (
    SELECT datid, usesysid FROM pg_stat_activity
    WHERE datid IS NOT NULL AND usesysid IS NOT NULL AND coalesce(backend_type = 'client backend', true)
      AND pid <> pg_backend_pid()
      AND NOT (starts_with(application_name, 'pgbraid ') AND right(application_name, length($1::text) + 1) = ' ' || $1)
)
SELECT 'server' AS scope, current_setting('max_connections')::int AS setting,
       CASE WHEN rolsuper THEN 0 ELSE current_setting('superuser_reserved_connections')::int END
       + coalesce((SELECT current_setting('reserved_connections', true)::int FROM pg_roles r
                   WHERE rolname = 'pg_use_reserved_connections' AND NOT pg_has_role(me.oid, r.oid, 'USAGE')), 0) AS reserved,
       (SELECT count(*) FROM others) AS used
FROM me
UNION ALL
SELECT 'role', rolconnlimit, 0, (SELECT count(*) FROM others WHERE usesysid = me.oid)
FROM me WHERE rolconnlimit >= 0 AND NOT rolsuper
UNION ALL
SELECT 'database', datconnlimit, 0, (SELECT count(*) FROM others WHERE datid = d.oid)
FROM me, pg_database d WHERE datname = current_database() AND datconnlimit >= 0 AND NOT rolsuper
