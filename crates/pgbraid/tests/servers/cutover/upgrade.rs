//! A whole upgrade under load, and its rollback.

use std::fs;

use super::*;

const PAYMENTS: &str = "pgbench_history";

/// `pgbench`, which logs each commit that the server acknowledges.
struct Load {
    pgbench: Daemon,
    logs: tempfile::TempDir,
}

impl Load {
    fn start(db: &Db) -> Self {
        let (logs, before) = (tempfile::tempdir().unwrap(), db.count(PAYMENTS));
        let mut command =
            db.client("pgbench", &["--no-vacuum", "--client=3", "--rate=150", "--time=600", "--log"]);
        command.current_dir(&logs).env("PGOPTIONS", "-csynchronous_commit=off");
        let pgbench = Daemon::spawn(command).unwrap();
        db.until(&format!("SELECT count(*) > {before} + 30 FROM {PAYMENTS}"));
        Self { pgbench, logs }
    }

    /// Waits for the fence to end every client, and returns how many commits they were told of.
    fn acknowledged(self) -> u64 {
        assert_says(&self.pgbench.finish().unwrap().text, &["pgbraid cutover has stopped writes"]);
        let logs =
            fs::read_dir(&self.logs).unwrap().map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
        logs.map(|log| log.lines().count() as u64).sum()
    }
}

#[test]
fn an_upgrade_and_its_rollback_lose_no_acknowledged_commit() {
    let mut f = Fixture::with_databases("", "");
    pgbraid_sandbox::run(&mut f.source.client("pgbench", &["--initialize", "--init-steps=tGpf", "--quiet"]))
        .unwrap();
    f.source.run("ALTER TABLE pgbench_history ADD id bigserial UNIQUE");
    f.flags.extend(["--copy-schema".into(), "--keyless=full".into()]);

    let load = Load::start(&f.source);
    f.expect(&["check"], 0, &[]);
    f.follow(&[]);
    f.expect(&["verify"], 0, &[]);
    cut_over(&mut f, &["--reverse"]);
    let on_the_old_side = load.acknowledged();
    assert_eq!(f.target.count(PAYMENTS), on_the_old_side);
    f.assert_equal(&[]);

    let load = Load::start(&f.target);
    let mut back = way_back(&f);
    back.expect(&["verify"], 0, &[]);
    cut_over(&mut back, &[]);
    assert_eq!(f.source.count(PAYMENTS), on_the_old_side + load.acknowledged());
    f.assert_equal(&[]);
    f.source.run("INSERT INTO pgbench_history (delta) VALUES (0)");
    assert_eq!(f.source.count("pg_replication_slots") + f.target.count("pg_replication_slots"), 0);
}
