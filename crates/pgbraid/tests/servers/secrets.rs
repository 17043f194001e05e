//! Secrets stay out of messages and arguments, and names from a database stay data.

use std::os::unix::fs::PermissionsExt;

use pgbraid_sandbox::Daemon;

use crate::support::{Fixture, suggested_sql, until};

#[test]
fn no_secret_reaches_pg_dumps_arguments_or_the_output() {
    let (f, folder) = (Fixture::new(""), tempfile::tempdir().unwrap());
    f.source.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    let (program, arguments) = (folder.path().join("pg_dump"), folder.path().join("arguments"));
    let real = f.target.installation.bin.join("pg_dump");
    let real = if f.source.version() > f.target.version() {
        f.source.installation.bin.join("pg_dump")
    } else {
        real
    };
    std::fs::write(&program, format!("#!/bin/sh\necho \"$@\" >> {arguments:?}\nexec {real:?} \"$@\"\n"))
        .unwrap();
    std::fs::set_permissions(&program, std::fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = f.command(&["run", "--copy-schema", "--until-caught-up"]);
    command
        .env("PATH", folder.path())
        .env("PGBRAID_SOURCE", format!("{} sslpassword=hush", f.source.conninfo()));
    let output = f.expect_of(Daemon::spawn(command).unwrap(), 0, &[]);
    f.assert_equal(&[]);
    let arguments = std::fs::read_to_string(arguments).unwrap();
    assert!(arguments.contains("--schema-only"), "{arguments}");
    for text in [output, arguments] {
        assert!(!text.contains("hush") && !text.contains(f.source.password()), "{text}");
    }
}

#[test]
fn a_server_that_is_down_is_waited_for_whatever_its_name() {
    let (f, folder) = (Fixture::new(""), tempfile::tempdir().unwrap());
    let source = format!("host='{}/postgres-service FATAL certificate'", folder.path().display());
    let mut daemon = Daemon::spawn(f.command(&["run", "--source", &source])).unwrap();
    until("a second attempt", || {
        assert!(!daemon.has_exited().unwrap(), "{}", daemon.log());
        daemon.log().contains("trying again")
    });
}

#[test]
fn a_hint_names_the_right_object_and_sends_no_control_character() {
    let mut f = Fixture::new(r#"CREATE TABLE U&"a\001b[2J\202e\\""" (id int PRIMARY KEY)"#);
    f.follow(&[]);
    f.source.run(
        r#"ALTER TABLE U&"a\001b[2J\202e\\""" ADD U&"line\000abreak\2066" int;
           INSERT INTO U&"a\001b[2J\202e\\""" VALUES (1, 1)"#,
    );
    f.await_blocked("is missing on the target");
    let texts =
        [f.await_log("ADD COLUMN"), f.expect(&["status"], 0, &[]), f.expect(&["status", "--json"], 0, &[])];
    for text in &texts {
        assert!(!text.contains(['\x1b', '\u{202e}', '\u{2066}']), "{text:?}");
    }
    f.target.script(suggested_sql(&texts[0]).lines().find(|line| line.contains("ADD COLUMN")).unwrap());
    f.settle();
}
