//! `--config`.

use crate::operate::status;
use crate::support::Fixture;

fn file(bytes: impl AsRef<[u8]>) -> (tempfile::NamedTempFile, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let flag = format!("--config={}", file.path().display());
    (file, flag)
}

#[test]
fn flags_win_over_the_environment_which_wins_over_the_file() {
    let mut f = Fixture::unpublished(
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (LIKE a INCLUDING ALL); CREATE TABLE c ()",
    );
    f.source.run("INSERT INTO a VALUES (1); INSERT INTO b VALUES (2)");
    let text = format!(
        "\u{feff}# As Notepad saves it\r\nsource = 'port=1'\r\ntarget = '{}'\r\nname = 'not_this'\r\nwriters = 2\r\n\
         table = ['a', 'b']\r\nexit_on_error = true\r\nno-copy = false\r\ntimeout = '1min'\r\n",
        f.target.conninfo()
    );
    let (_file, config) = file(text);
    for (flags, writers) in [(&[&*config][..], 2), (&["--writers=3", &config], 3)] {
        f.follow(flags);
        f.until("the writers", |f| status(f)["writers"] == writers);
        f.stop();
    }
    f.assert_equal(&["c"]);
    let mut from_file = f.command(&["status", &config]);
    from_file.env_remove("PGBRAID_TARGET");
    f.expect_of(pgbraid_sandbox::Daemon::spawn(from_file).unwrap(), 0, &["2 of 2 ready"]);
}

#[test]
fn a_flag_wins_over_its_opposite_in_the_file() {
    let f = Fixture::unpublished("CREATE TABLE a (id int PRIMARY KEY)");
    let (_file, config) = file("follow-schema = true");
    for (flags, follows) in [(&[&*config][..], true), (&[&config, "--no-follow-schema"], false)] {
        f.catch_up(flags);
        assert_eq!(status(&f)["follows_schema"], follows);
    }
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_no_password() {
    let f = Fixture::unpublished("");
    let cases: [(&[u8], &[&str]); 9] = [
        (b"\n\nwritters = 2", &["line 3", "\"writters\"", "nearest valid key is \"writers\""]),
        (b"writers = 99", &["line 1", "\"writers\"", "1 to 64"]),
        (b"\r\nmemory = 64", &["line 2", "\"memory\"", "64MB"]),
        (b"streaming = 'maybe'", &["parallel, on, off"]),
        (b"two-phase = 'maybe'", &["true or false"]),
        (b"no-copy = true\nno_copy = true", &["line 2", "twice"]),
        (b"\nsource = host=a password=hunter2", &["line 2", "double quotes"]),
        (b"[run]\nwriters = 2", &["unknown key \"run\""]),
        (b"name = '\xff'", &["UTF-8"]),
    ];
    for (bytes, phrases) in cases {
        let (file, config) = file(bytes);
        let said = f.expect(&["run", &config], 2, phrases);
        assert!(said.contains(&file.path().display().to_string()) && !said.contains("hunter2"), "{said}");
    }
    f.expect(&["run", "--config=/no/such/file"], 2, &["/no/such/file"]);
    f.expect(&["run", "--config=/dev/zero"], 2, &["larger than 1MB"]);
}

#[test]
fn a_connection_string_in_the_wrong_place_does_not_show_its_password() {
    let f = Fixture::unpublished("");
    for stray in
        ["password=hunter2", "postgresql://app:hunter2@db/shop", "--writers=host=a password='hunter 2'"]
    {
        assert!(!f.expect(&["run", stray], 2, &["error:"]).contains("hunter"));
    }
}

#[test]
fn values_are_taken_as_people_type_them() {
    let mut f = Fixture::unpublished(
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (LIKE a INCLUDING ALL); CREATE TABLE c ()",
    );
    f.source.run("INSERT INTO a VALUES (1); INSERT INTO b VALUES (2)");
    let (file, _) = file(
        "Memory = '1GiB'\nspool_limit = '1G'\ntimeout = '5m'\nbulk-decoding = 'OFF'\non-conflict = 'source_wins'\n\
         streaming = false\nexit-on-error = 'on'\ntable = 'public.a, public.b'\n",
    );
    let target = format!("--target=\"{}\"\r", f.target.conninfo().replace("dbname=", "Database="));
    f.follow(&["-c", &file.path().to_string_lossy(), &target]);
    f.target.run("INSERT INTO a VALUES (3)");
    f.source.run("INSERT INTO a VALUES (3)");
    f.expect(&["set", "On_Missing=SKIP"], 0, &["on-missing="]);
    f.wait();
    f.assert_equal(&["c"]);
    let said = f.expect(&["status", "--target=host=db1 password=hunter two"], 2, &["password='a b'"]);
    assert!(!said.contains("hunter") && !said.contains("two"), "{said}");
}
