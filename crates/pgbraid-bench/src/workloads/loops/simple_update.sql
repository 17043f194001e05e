DECLARE
    account int := 1 + floor(random() * 100000 * branches);
    teller int := 1 + floor(random() * 10 * branches);
    branch int := 1 + floor(random() * branches);
    amount int := floor(random() * 10001) - 5000;
BEGIN
    UPDATE pgbench_accounts SET abalance = abalance + amount WHERE aid = account;
    INSERT INTO pgbench_history (tid, bid, aid, delta, mtime) VALUES (teller, branch, account, amount, now());
END;
