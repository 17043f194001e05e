-- Two updates and an insert, each in any of the tables.
BEGIN
    FOR again IN 1..2 LOOP
        EXECUTE format('UPDATE ledger%s SET balance = balance + $1 WHERE id = $2', 1 + floor(random() * 500))
        USING n, 1 + floor(random() * rows_each)::int;
    END LOOP;
    EXECUTE format('INSERT INTO ledger%s VALUES ($1, 0, $2)', 1 + floor(random() * 500))
    USING rows_each + n, md5(n::text);
END;
