-- Only a physical walsender has a role and no database. A logical one has neither while it logs in.
SELECT EXISTS (SELECT FROM pg_stat_replication JOIN pg_stat_activity a USING (pid)
               WHERE a.datid IS NULL AND a.usesysid IS NOT NULL)
