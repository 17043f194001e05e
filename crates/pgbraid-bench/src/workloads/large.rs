//! One large transaction, from its first statement on the source to its arrival on the target.
//!
//! The subscriber is running and idle before, so one that streams can work while the source does.

use std::time::Instant;

use pgbraid_sandbox::{Database, Result};

use super::Workload;
use crate::contenders::{Contender, MILESTONE, Setup};
use crate::lap::Lap;
use crate::race::Race;
use crate::servers::{in_parallel, warm};

/// Values of `logical_decoding_work_mem`, past which the source streams a transaction or spills it.
const DECODING_MEMORY: [&str; 3] = ["64kB", "256kB", "64MB"];

#[derive(Debug, Clone, Copy)]
enum Change {
    Insert,
    Update,
    Delete,
    /// An insert of which the last rows, this percentage, are rolled back to a savepoint.
    Rollback(u64),
}

impl Change {
    fn sql(self, rows: u64) -> String {
        match self {
            Self::Insert => insert(0, rows),
            Self::Update => "UPDATE reading SET level = level + 1".into(),
            Self::Delete => "DELETE FROM reading".into(),
            Self::Rollback(percent) => {
                let kept = rows - rows * percent / 100;
                format!("{}; SAVEPOINT tail; {}; ROLLBACK TO tail", insert(0, kept), insert(kept, rows))
            }
        }
    }
}

fn insert(after: u64, last: u64) -> String {
    format!(
        "INSERT INTO reading SELECT n, md5(n::text), '2025-06-01 12:00+00', n FROM generate_series({}, {last}) n",
        after + 1
    )
}

pub fn workloads() -> Vec<Workload> {
    let workload = |change: Change, memory: &'static str| {
        let verb = format!("{change:?}").to_lowercase();
        let (name, what) = match change {
            Change::Rollback(percent) => {
                (format!("rollback{percent}"), format!("insert of --rows rows, {percent}% rolled back"))
            }
            _ => (verb.clone(), format!("{verb} of --rows rows")),
        };
        let name = format!("large-{name}-{}", memory.to_lowercase());
        let summary = format!("One {what}; logical_decoding_work_mem = {memory}");
        Workload {
            contenders: &[Contender::Pgbraid, Contender::Builtin, Contender::BuiltinUnstreamed],
            ..Workload::new(&name, &summary, move |race| run(race, change, memory))
        }
    };
    let rollbacks = [5, 10, 20, 50].map(Change::Rollback);
    let changes = [Change::Insert, Change::Update, Change::Delete].into_iter().chain(rollbacks);
    changes.flat_map(|change| DECODING_MEMORY.map(|memory| workload(change, memory))).collect()
}

fn run(race: &Race<'_>, change: Change, memory: &str) -> Result {
    let rows = race.options.scaled(race.options.rows);
    let before = if matches!(change, Change::Update | Change::Delete) { rows } else { 0 };
    let fill = |database: &Database| {
        database
            .run("CREATE TABLE reading (id int NOT NULL, sensor text, taken_at timestamptz, level bigint)")?;
        database.run(&insert(0, before))?;
        database.run("ALTER TABLE reading ADD PRIMARY KEY (id)")
    };
    let pair = || {
        let (source, target) = race.servers.pair(&format!("{before} readings"), &fill)?;
        source.run(&format!("ALTER DATABASE {} SET logical_decoding_work_mem = '{memory}'", source.name))?;
        Ok((source, target))
    };
    race.live_laps(Setup::default(), pair, |subscription, source, target| {
        in_parallel(|| warm(source), || warm(target))?;

        let started = Instant::now();
        source.run(&format!("BEGIN; {}; {MILESTONE}; COMMIT", change.sql(rows)))?;
        let time = subscription.await_milestone()? - started;
        Ok(Lap::new(subscription.contender, time.as_secs_f64()).with(subscription.peak_memory()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rollback_takes_its_share_of_the_rows() {
        let sql = Change::Rollback(20).sql(1000);
        let (kept, undone) = sql.split_once("SAVEPOINT").unwrap();
        assert!(kept.contains("(1, 800)") && undone.contains("(801, 1000)"), "{sql}");
    }
}
