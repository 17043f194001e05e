//! A backlog for pglogical too.
//!
//! Debian 12 packages it for PostgreSQL 15, so it has two servers of its own, with a backlog that is
//! written in the same way. `--versions 15:15` puts the others on that version as well.

use pgbraid_sandbox::{Installation, Result};

use super::Workload;
use super::backlog::{Backlog, LOOPED_TPC_B};
use crate::contenders::Contender::{Builtin, Pgbraid, Pglogical};
use crate::race::Race;
use crate::servers::Servers;

pub fn workloads() -> Vec<Workload> {
    let workload = |name, backlog: Backlog| Workload {
        contenders: &[Pgbraid, Builtin, Pglogical],
        ..backlog.workload_with(name, "TPC-B transactions, with pglogical on PostgreSQL 15 as a peer", run)
    };
    let backlog = Backlog { transactions: 120_000, ..LOOPED_TPC_B };
    vec![workload("peers", backlog), workload("peers-slow-disk", backlog.on_slow_disk())]
}

fn run(backlog: &Backlog, race: &Race<'_>) -> Result {
    if !race.order.contains(&Pglogical) {
        return backlog.run(race, |_, setup| setup, None);
    }
    let has_pglogical = |found: &Installation| found.bin.with_file_name("lib").join("pglogical.so").is_file();
    let Some(installation) = Installation::at("/usr/lib/postgresql/15/bin".into()).filter(has_pglogical)
    else {
        race.note(
            "skipped: needs pglogical; on Debian 12, apt-get install postgresql-15 postgresql-15-pglogical",
        );
        return Ok(());
    };
    let settings = [("shared_preload_libraries", "pglogical")];
    let mut own = Servers::start(&[installation.clone(), installation], &settings)?;
    own.use_disk(backlog.disk)?;
    let [source, target, peer] = [&race.servers.source, &race.servers.target, &own.source]
        .map(|server| &server.cluster.installation.full_version);
    let query = "SELECT default_version FROM pg_available_extensions WHERE name = 'pglogical'";
    let extension: String = own.source.cluster.admin().value(query)?;
    race.note(format!(
        "pgbraid and the built-in subscriber on PostgreSQL {source} to {target}, \
         pglogical {extension} on {peer} to {peer}"
    ));
    race.watchdog.guard(|| own.halt(), || laps(backlog, race, &own))
}

fn laps(backlog: &Backlog, race: &Race<'_>, own: &Servers) -> Result {
    let parts = [race.subset(race.servers, |one| one != Pglogical), race.subset(own, |one| one == Pglogical)];
    let mut prepared = Vec::new();
    for part in &parts {
        let (source, subscriptions) = backlog.subscribe(part, &part.order, |_, setup| setup)?;
        let (transactions, _) = backlog.write(part, &source)?;
        prepared.push((source, subscriptions, transactions));
    }
    for &contender in &race.order {
        let (_, subscriptions, transactions) = &mut prepared[usize::from(contender == Pglogical)];
        race.record(backlog.drain(subscriptions.remove(0), *transactions)?);
    }
    race.servers.source.discard(&prepared[0].0)
}
