//! The one way to skip a test, or a part of one, that a server is too old for.

use std::io::Write;

use super::Db;

impl Db {
    /// Whether the server has a feature that came with version `since`. If not, the caller must skip what needs it.
    ///
    /// A skip is printed in cargo's normal output. It fails the test on the newest supported version, because then no
    /// run would ever cover the skipped code. Use [`Db::version`] only where each version has something to check.
    #[track_caller]
    pub fn supports(&self, feature: &str, since: u32) -> bool {
        let version = self.version();
        if version >= since {
            return true;
        }
        let thread = std::thread::current();
        let test = thread.name().unwrap_or("a test");
        let reason = format!("{feature} (needs PostgreSQL {since}, and the server is {version})");
        assert!(
            version < pgbraid_sandbox::NEWEST_VERSION,
            "{test} is skipped even on the newest version: {reason}"
        );
        // The test harness captures `eprintln!`, but not a direct write.
        std::io::stderr().write_all(format!("SKIPPED in {test}: {reason}\n").as_bytes()).unwrap();
        false
    }
}

#[test]
#[should_panic(expected = "is skipped even on the newest version")]
fn a_skip_on_the_newest_version_fails() {
    let mut db = (*super::Fixture::unpublished("").source).clone();
    db.installation.version = pgbraid_sandbox::NEWEST_VERSION;
    Db::from(db).supports("a feature of the future", pgbraid_sandbox::NEWEST_VERSION + 1);
}
