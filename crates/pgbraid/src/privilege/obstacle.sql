-- Why this session cannot run statements as the role {role}, or NULL if it can.
CASE
  WHEN pg_is_in_recovery() THEN 'standby'
  WHEN NOT pg_has_role({role}, 'USAGE')
    OR NOT pg_has_role({role}, CASE WHEN current_setting('server_version_num')::int < 160000 THEN 'MEMBER' ELSE 'SET' END) THEN 'not_member'
  WHEN NOT current_setting('is_superuser')::bool AND NOT has_database_privilege({role}, current_database(), 'TEMP') THEN 'no_temp'
  -- These two roles can name a function in any session's temporary schema, so the function's owner could alter it.
  WHEN EXISTS (SELECT FROM pg_roles r
               WHERE pg_has_role(r.oid, {role}, 'USAGE') AND NOT pg_has_role(r.oid, current_user, 'MEMBER')
                 AND (pg_has_role(r.oid, 'pg_read_all_data', 'USAGE') OR pg_has_role(r.oid, 'pg_write_all_data', 'USAGE')))
    THEN 'reaches_all_schemas'
END
