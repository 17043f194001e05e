-- The rows are changed in random order, so neither subscriber gains from the order in which they arrive.
BEGIN
    FOR again IN 1..1500 * branches LOOP
        UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = (SELECT 1 + floor(random() * branches * 100000)::int);
    END LOOP;
END;
