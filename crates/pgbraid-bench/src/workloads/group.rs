//! A backlog drained by one link of a two-node group, or by the built-in subscriber with `origin = none`.
//!
//! A database can be in one group only, so each lap has a source and a backlog of its own. A group's
//! triggers are on the source in pgbraid's laps alone, and the source's two rates show what they cost.

use pgbraid_sandbox::{Database, Result};

use super::Workload;
use super::backlog::{Backlog, TPC_B};
use crate::contenders::{Setup, Subscription};
use crate::lap::Measure;
use crate::race::Race;
use crate::servers::{in_parallel, publish, warm};

/// The keys and replica identities that a group requires. The built-in subscriber gets them too.
const KEYS_AND_IDENTITIES: &str = "
    ALTER TABLE pgbench_history ADD COLUMN id bigserial PRIMARY KEY;
    DO $$ DECLARE name regclass; BEGIN
        FOR name IN SELECT oid FROM pg_class WHERE relnamespace = 'public'::regnamespace AND reltoastrelid <> 0 LOOP
            EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', name);
        END LOOP;
    END $$";

const LOWER_KEYS: &str = "ALTER SEQUENCE pgbench_history_id_seq MAXVALUE 999999999999";
const UPPER_KEYS: &str =
    "ALTER SEQUENCE pgbench_history_id_seq MINVALUE 1000000000000 START 1000000000000 RESTART";

pub fn workloads() -> Vec<Workload> {
    let backlog = Backlog { extra_sql: Some(KEYS_AND_IDENTITIES), ..TPC_B };
    let workload = |name, backlog: Backlog| Workload {
        since: 16,
        ..backlog.workload_with(name, "TPC-B transactions, through a link of a two-node group", run)
    };
    vec![workload("group-catch-up", backlog), workload("group-catch-up-slow-disk", backlog.on_slow_disk())]
}

fn run(backlog: &Backlog, race: &Race<'_>) -> Result {
    let Race { servers, options, .. } = *race;
    race.note("the built-in subscriber has origin = none, and its source has no triggers");
    // Build the templates before `track_commit_timestamp` is on. Otherwise the built-in subscriber logs a conflict for
    // each row.
    let fill = |database: &Database| backlog.fill(database, options);
    in_parallel(
        || servers.source.template(backlog.template, &fill),
        || servers.target.template(backlog.template, &fill),
    )?;
    servers.restart_with("track_commit_timestamp", "on")?;
    for &contender in &race.order {
        let (source, target) = backlog.pair(race)?;
        source.run(LOWER_KEYS)?;
        target.run(UPPER_KEYS)?;
        publish(&target)?;
        let setup = Setup { group: true, ..Setup::default() };
        let mut subscription = Subscription::new(race, contender, &source, &target, setup)?.establish()?;
        subscription.pause()?;
        // Forming a group reads every row into the cache. Warm every source, so that pgbraid's has no advantage.
        warm(&source)?;

        let (transactions, seconds) = backlog.write(race, &source)?;
        let lap = backlog.drain(subscription, transactions)?;
        servers.source.discard(&source)?;
        race.record(lap.with([(Measure::SourceTransactionsPerSecond, transactions as f64 / seconds)]));
    }
    servers.restart_with("track_commit_timestamp", "off")
}
