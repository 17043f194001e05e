//! On a target that waits for its disk, pgbraid adds writers and reads ahead, and nothing depends on that.

use std::time::Duration;

use pgbraid_sandbox::Shutdown;
use pgbraid_sandbox::slow_disk::SlowDisk;

use crate::operate::status;
use crate::support::Fixture;

/// Each row has a page of its own.
const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v int, pad char(800)) WITH (fillfactor = 10);
                     INSERT INTO t SELECT n, 0, '' FROM generate_series(1, 8000) n";
/// The first four batches can take 8,000 of these, and writers are added only while more are waiting.
const SMALL_TRANSACTIONS: &str = "DO $$ BEGIN FOR n IN 1..12000 LOOP UPDATE t SET v = v + 1 WHERE id = 1 + n * 997 % 8000; COMMIT; END LOOP; END $$";

/// Runs `test` with a backlog of `changes`, and a target whose every read takes 3 ms.
fn on_slow_disk(changes: &str, max_connections: &str, test: impl FnOnce(&mut Fixture)) {
    let mut f = Fixture::new(TABLE);
    f.catch_up(&["--no-copy"]);
    f.source.run(changes);
    f.target_server().configure("max_connections", max_connections).unwrap();
    let disk = SlowDisk::build(f.target_server().folder()).unwrap();
    f.target_server().stop(Shutdown::Fast).unwrap();
    f.target_server().start_with(&disk.environment()).unwrap();
    disk.set(Duration::from_millis(3), Duration::ZERO).unwrap();
    test(&mut f);
    disk.set(Duration::ZERO, Duration::ZERO).unwrap();
    f.assert_equal(&[]);
    f.target_server().restart(Shutdown::Fast).unwrap();
}

#[test]
fn writers_are_added_until_a_number_is_set_and_status_says_why() {
    on_slow_disk(SMALL_TRANSACTIONS, "100", |f| {
        f.follow(&[]);
        f.until("more writers", |f| status(f)["writers"].as_u64() > Some(4));
        assert_ne!(status(f)["writers_reason"], "they keep up");
        f.expect(&["set", "writers=2"], 0, &[]);
        f.target
            .until("SELECT count(*) = 2 FROM pg_stat_activity WHERE application_name LIKE 'pgbraid writer%'");
        f.until("the reason", |f| status(f)["writers_reason"] == "that number is set");
        f.expect(&["set", "writers=AUTO"], 0, &[]);
        f.until("the default", |f| status(f)["writers"] == 4);
        f.stop();
    });
}

#[test]
fn added_writers_leave_half_of_the_free_connections_to_others() {
    on_slow_disk(SMALL_TRANSACTIONS, "20", |f| {
        f.follow(&[]);
        f.until("more writers", |f| status(f)["writers"].as_u64() > Some(4));
        assert!(status(f)["writers"].as_u64() <= Some(12));
        f.stop();
    });
}

#[test]
fn idle_writers_read_a_large_transaction_ahead_even_if_it_locks_them_out() {
    let changes =
        "UPDATE t SET v = 1; TRUNCATE t; INSERT INTO t SELECT n, 2, '' FROM generate_series(1, 2000) n";
    on_slow_disk(changes, "100", |f| assert!(f.catch_up(&["--streaming=off"])["read_ahead"] > 0));
}
