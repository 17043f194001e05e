-- The tables and partitions that hold the rows of the tables in $1, as the open transaction has left them.
WITH RECURSIVE {tree}
SELECT root::int8, c.oid::int8, c.oid::regclass::text AS name, pg_relation_size(c.oid) > 0 AS has_pages,
       concat_ws(' ', relfilenode, pg_stat_get_xact_tuples_inserted(c.oid), pg_stat_get_xact_tuples_updated(c.oid),
                 pg_stat_get_xact_tuples_deleted(c.oid),
                 -- Without the counts, any table may have been written.
                 CASE WHEN NOT current_setting('track_counts')::bool THEN clock_timestamp() END) AS version,
       ARRAY(SELECT attname FROM pg_attribute
             WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attname) AS columns,
       (SELECT coalesce(json_object_agg(attnum, concat(attname, ' ', attmissingval)), '{}') FROM pg_attribute
        WHERE attrelid = c.oid AND atthasmissing AND NOT attisdropped) AS missing
FROM tree JOIN pg_class c USING (oid) WHERE relkind = 'r'
