-- What the role `r` can do beyond the objects that it owns or is granted, itself or as a role that it is a member of.
ARRAY(SELECT DISTINCT power
      FROM (SELECT * FROM pg_roles WHERE rolsuper OR rolcreaterole OR rolreplication OR rolbypassrls OR rolname ~ '^pg_' OFFSET 0) other,
           unnest(ARRAY[CASE WHEN other.rolsuper THEN 'SUPERUSER' END, CASE WHEN other.rolcreaterole THEN 'CREATEROLE' END,
                        CASE WHEN other.rolreplication THEN 'REPLICATION' END, CASE WHEN other.rolbypassrls THEN 'BYPASSRLS' END,
                        substring(other.rolname FROM '^pg_(?!database_owner).*')]) power
      WHERE power IS NOT NULL AND pg_has_role(r.oid, other.oid, 'MEMBER'))
