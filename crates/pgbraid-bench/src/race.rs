//! Orders and runs the laps of one workload.

use std::cell::{Cell, RefCell};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use pgbraid_sandbox::{Database, Result, Subscriber};

use crate::contenders::{Contender, Setup, Subscription};
use crate::lap::Lap;
use crate::options::Options;
use crate::results::Outcome;
use crate::servers::Servers;
use crate::watchdog::Watchdog;
use crate::workloads::Workload;

/// All that a workload needs to run.
pub struct Race<'a> {
    pub servers: &'a Servers,
    pub options: &'a Options,
    pub watchdog: &'a Watchdog<'a>,
    /// The contender of each lap.
    pub order: Vec<Contender>,
    subscriptions: Cell<u32>,
    laps: RefCell<Vec<Lap>>,
    notes: RefCell<Vec<String>>,
}

impl<'a> Race<'a> {
    /// A race with only some of the contenders, on `servers`. The caller records their laps in the original race.
    pub fn subset(&self, servers: &'a Servers, is_in: impl Fn(Contender) -> bool) -> Self {
        let order = self.order.iter().copied().filter(|&contender| is_in(contender)).collect();
        let (subscriptions, laps, notes) = Default::default();
        Self { servers, order, subscriptions, laps, notes, ..*self }
    }

    /// Adds something that a reader must know to judge the figures.
    pub fn note(&self, text: impl Into<String>) {
        self.notes.borrow_mut().push(text.into());
    }

    /// Keeps a finished lap, and starts the time limit afresh for the next.
    pub fn record(&self, lap: Lap) {
        self.laps.borrow_mut().push(lap);
        self.watchdog.renew();
    }

    /// pgbraid's command line, with a name that no other subscription of this race has.
    pub fn subscriber(&self, source: Database, target: Database) -> Result<Subscriber> {
        let name = format!("lap{}", self.subscriptions.replace(self.subscriptions.get() + 1));
        Ok(Subscriber { program: self.options.pgbraid()?, source, target, name })
    }

    /// Runs every lap on a new source and target from `pair`, with a subscription that is already running.
    pub fn live_laps(
        &self,
        setup: Setup,
        pair: impl Fn() -> Result<(Database, Database)>,
        measure: impl Fn(&mut Subscription<'_>, &Database, &Database) -> Result<Lap>,
    ) -> Result {
        for &contender in &self.order {
            let (source, target) = pair()?;
            let mut subscription =
                Subscription::new(self, contender, &source, &target, setup)?.establish()?;
            let lap = measure(&mut subscription, &source, &target)?;
            subscription.finish()?;
            self.servers.discard_pair(&source, &target)?;
            self.record(lap);
        }
        Ok(())
    }
}

/// Runs a workload. Laps that ended before an error stay in `outcome`.
pub fn run(
    workload: &Workload,
    servers: &Servers,
    options: &Options,
    interrupted: &AtomicBool,
    outcome: &mut Outcome,
) -> Result {
    let watchdog = &Watchdog::new(Duration::from_secs(options.time_limit.into()), interrupted);
    let mut order = order(workload.contenders, options.rounds, workload.single_builtin_lap);
    order.retain(|&contender| options.admits(contender));
    if workload.builtin_on_request && options.only.is_none() {
        order.retain(|contender| contender.is_pgbraid());
    }
    let (subscriptions, laps, notes) = Default::default();
    let race = Race { servers, options, watchdog, order, subscriptions, laps, notes };
    let ended = watchdog.guard(|| servers.halt(), || (workload.run)(&race));
    outcome.laps.extend(race.laps.take());
    outcome.notes.extend(race.notes.take());
    ended
}

/// Every other round runs backwards (ABBA), so that a steady drift in the machine's speed favours no contender.
fn order(contenders: &[Contender], rounds: u32, single_builtin_lap: bool) -> Vec<Contender> {
    let round = |number: u32| {
        let mut round = contenders.to_vec();
        round.retain(|&contender| contender == Contender::Pgbraid || number == 0 || !single_builtin_lap);
        if number % 2 == 1 {
            round.reverse();
        }
        round
    };
    (0..rounds).flat_map(round).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contenders::Contender::{Builtin as B, BuiltinUnstreamed as C, Pgbraid as A};

    #[test]
    fn rounds_alternate() {
        assert_eq!(order(&[A, B], 3, false), [A, B, B, A, A, B]);
        assert_eq!(order(&[A, B, C], 2, false), [A, B, C, C, B, A]);
    }

    #[test]
    fn a_single_builtin_lap_leaves_pgbraid_its_rounds() {
        assert_eq!(order(&[A, B], 3, true), [A, B, A, A]);
    }
}
