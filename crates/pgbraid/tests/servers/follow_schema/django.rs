//! Django's own migrations and an application's, forward and back under load.

use std::process::Command;

use super::*;
use crate::support::{Background, ledger};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/servers/follow_schema/django");

/// Each works only while the tables that it names exist.
const WRITES: [&str; 3] = [
    "INSERT INTO auth_user (password, is_superuser, username, first_name, last_name, email, is_staff, is_active, date_joined, last_login)
     VALUES ('', false, left(md5(random()::text), 20), '', '', '', false, true, now(), now())",
    "INSERT INTO shop_item (name, price) VALUES (md5(random()::text), '7')",
    "UPDATE shop_item SET name = md5(name) WHERE id % 5 = 0",
];

#[test]
fn migrations_run_forward_and_back_under_load() {
    let tools = pgbraid_sandbox::run(&mut Command::new(format!("{ROOT}/scripts/python-tools"))).unwrap();
    let mut f = fixture(ledger::SCHEMA);
    f.follow(&["--exit-on-error"]);
    let auditor = ledger::auditor(&f.target);
    for targets in [
        &["auth 0001", "shop 0001"][..],
        &[""],
        &["shop 0001", "auth 0004"],
        &["contenttypes zero", "shop zero"],
    ] {
        let texts = WRITES.into_iter().chain(["SELECT transfer(1)"]);
        let writers =
            Background::writers(&f.source, texts.map(|sql| format!("{sql}; SELECT pg_sleep(0.01)")));
        for target in targets {
            let mut migrate = Command::new(format!("{}/python", tools.trim()));
            migrate
                .args(["-B", "-m", "django", "migrate", "--settings=settings"])
                .args(target.split_whitespace());
            let output =
                pgbraid_sandbox::run(migrate.current_dir(PROJECT).env("CONNINFO", f.source.conninfo()))
                    .unwrap();
            assert!(output.contains("... OK"), "{output}");
            writers.await_more(20);
        }
        drop(writers);
        settle(&mut f);
        assert!(
            targets.contains(&"shop zero") || f.target.count("auth_user") * f.target.count("shop_item") > 0
        );
    }
    drop(auditor);
}
