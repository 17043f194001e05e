//! A workload in which any state but a prefix of the source's history shows.
//!
//! A transfer changes two accounts and adds its clerk's next entry. Half a transaction, or one that
//! is applied twice, breaks the totals; one that overtakes another leaves a hole in the entries.

use super::{Background, Db};

/// `SELECT transfer(clerk)` makes one transfer, and `CALL transfers(clerk, n)` commits `n` of them.
pub const SCHEMA: &str = "
    CREATE TABLE account (id int PRIMARY KEY, balance bigint NOT NULL);
    CREATE TABLE entry (clerk int, n int, payer int, payee int, amount int, PRIMARY KEY (clerk, n));
    CREATE FUNCTION transfer(who int) RETURNS void LANGUAGE plpgsql AS $$
    DECLARE
        low int := 1 + floor(random() * 200);
        high int := low + 1 + floor(random() * 200);
        sum int := 1 + floor(random() * 1000);
    BEGIN
        INSERT INTO account VALUES (low, -sum), (high, sum)
        ON CONFLICT (id) DO UPDATE SET balance = account.balance + excluded.balance;
        INSERT INTO entry
        VALUES (who, coalesce((SELECT n FROM entry WHERE clerk = who ORDER BY n DESC LIMIT 1), 0) + 1, low, high, sum);
    END $$;
    CREATE PROCEDURE transfers(who int, n int) LANGUAGE plpgsql AS $$
    BEGIN
        FOR i IN 1..n LOOP
            PERFORM transfer(who);
            COMMIT;
        END LOOP;
    END $$;";

/// Lists what shows that the database is no prefix.
pub const FAULTS: &str = "
    SELECT format('clerk %s has %s entries up to number %s', clerk, count(*), max(n))
    FROM entry GROUP BY clerk HAVING count(*) <> max(n)
    UNION ALL
    SELECT format('the balances add up to %s', sum(balance)) FROM account HAVING sum(balance) <> 0
    UNION ALL
    SELECT 'the balances do not match the entries'
    WHERE (SELECT coalesce(sum(id * balance), 0) FROM account)
       <> (SELECT coalesce(sum((payee - payer) * amount), 0) FROM entry)";

/// Clerks 1 to `count` make transfers, each in a session of its own.
#[track_caller]
pub fn clerks(source: &Db, count: u32) -> Background {
    Background::writers(source, (1..=count).map(|clerk| format!("SELECT transfer({clerk})")))
}

/// Reads the target over and over, and fails the test if it ever sees anything but a prefix.
#[track_caller]
pub fn auditor(target: &Db) -> Background {
    let target = target.clone();
    let auditor = Background::repeat([move || {
        let faults = target.attempt(FAULTS);
        faults.inspect(|faults| assert!(faults.is_empty(), "the target is no prefix: {faults:?}")).is_ok()
    }]);
    auditor.await_more(1);
    auditor
}

/// Waits until the target has more entries than it has now.
#[track_caller]
pub fn await_arrivals(target: &Db) {
    target.until(&format!("SELECT count(*) > {} FROM entry", target.count("entry")));
}
