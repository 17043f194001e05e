//! The user's commands around the pause in writes.

use super::*;

#[test]
fn each_command_runs_at_its_moment_and_a_failure_is_taken_back_or_finished_later() {
    let mut f = shop();
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    // Each notes whether the source takes a write.
    let conninfo = f.source.conninfo();
    let hook = |flag: &str, rest: &str| {
        let write = format!("psql -Xq \"{conninfo}\" -c 'DELETE FROM stock' 2>/dev/null");
        format!("--{flag}=echo {flag} $({write} && echo open || echo closed) >> {}; {rest}", log.display())
    };
    let run = |f: &Fixture, [stop, takeover]: [&str; 2], status, phrase| {
        let hooks = [
            hook("before-stop", ""),
            hook("on-stop", stop),
            hook("on-takeover", takeover),
            hook("on-failure", ""),
        ];
        let arguments =
            ["cutover", "--yes", "--timeout=5s"].into_iter().chain(hooks.iter().map(String::as_str));
        f.expect(&arguments.collect::<Vec<_>>(), status, &[phrase]);
        let lines = std::fs::read_to_string(&log).unwrap().replace('\n', ", ");
        std::fs::remove_file(&log).map(|()| lines).unwrap()
    };
    let undone = "before-stop open, on-stop closed, on-failure open, ";
    assert_eq!(run(&f, ["exit 7", ""], 1, "--on-stop has failed"), undone);
    assert_eq!(run(&f, ["/bin/sleep 600", ""], 5, "has killed that"), undone);
    assert_eq!(
        run(&f, ["", "false"], 1, "is not finished"),
        "before-stop open, on-stop closed, on-takeover closed, "
    );
    f.target.run(SELL);
    assert_eq!(run(&f, ["", ""], 0, "has taken over"), "on-takeover closed, ");
    f.await_exit(0, &["is cut over"]);
}
