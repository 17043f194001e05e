//! Gives a running engine what other threads have learned, and publishes the engine's statistics to them.

use std::time::Duration;

use pgbraid_core::apply::Engine;
use pgbraid_core::restart::PgoutputOptions;
use pgbraid_core::{Lsn, Problem};

use super::ApplyOptions;
use super::shared::SharedState;
use crate::pg::{Kind, Result};
use crate::state::control::Control;
use crate::state::settings::Tuning;
use crate::state::{SlotKind, Subscription};

/// The shared state is locked at most this often.
const INTERVAL: Duration = Duration::from_millis(4);

pub struct StreamControl<'a> {
    shared: &'a SharedState,
    options: &'a ApplyOptions,
    slot: SlotKind,
    pgoutput: PgoutputOptions,
    walsender: Option<i32>,
    spare_origins: Option<usize>,
    tuning: Tuning,
    /// The version of the operator's requests that the stream follows.
    version: i64,
    /// Whether one of those requests, such as a pause, can take effect only in a new stream.
    needs_restart: bool,
    next_at: Duration,
}

impl<'a> StreamControl<'a> {
    pub fn new(
        shared: &'a SharedState,
        options: &'a ApplyOptions,
        subscription: &Subscription,
        slot: SlotKind,
        pgoutput: PgoutputOptions,
        spare_origins: Option<usize>,
        walsender: i32,
    ) -> Self {
        let tuning = options.tuning.with(&subscription.settings);
        if slot == SlotKind::Apply {
            shared.source().walsender = Some(walsender);
            shared.stats().start_stream(tuning.writers);
        }
        let (version, needs_restart) = (subscription.control_version, subscription.paused);
        Self {
            shared,
            options,
            slot,
            pgoutput,
            walsender: Some(walsender),
            spare_origins,
            tuning,
            version,
            needs_restart,
            next_at: Duration::ZERO,
        }
    }

    pub fn set_walsender(&mut self, pid: Option<i32>) {
        if self.slot == SlotKind::Apply {
            (self.walsender, self.shared.source().walsender) = (pid, pid);
        }
    }

    /// Fails if the walsender is gone, which a dead link would not show for a long time.
    pub fn exchange(&mut self, engine: &mut Engine, now: Duration) -> Result<()> {
        if now < self.next_at {
            return Ok(());
        }
        self.next_at = now + INTERVAL;
        let source = *self.shared.source();
        engine.set_source_shutting_down(source.is_shutting_down, now);
        if self.slot == SlotKind::TableSync {
            return Ok(());
        }
        if source.walsender != self.walsender {
            return Err(Kind::Transient
                .because(Problem::new("lost the connection to the source: its walsender has ended")));
        }
        engine.set_synchronous(source.is_synchronous);
        let mut requests = self.shared.requests();
        self.follow(&requests.latest, engine);
        if !self.needs_restart && requests.latest.version >= self.version {
            requests.acked_version = self.version;
        }
        drop(requests);
        for (table, commit) in engine.take_truncated() {
            self.shared.suspects().note_truncate(table, commit);
        }
        let (gauges, mut stats) = (engine.gauges(now), self.shared.stats());
        stats.writers_reason = match self.tuning.sizes_pool {
            false => "that number is set",
            true if self.spare_origins.is_some_and(|spare| gauges.writers >= self.tuning.writers + spare) => {
                "each needs a replication origin, and the target has no more to spare"
            }
            true => gauges.writers_reason.text(),
        };
        if let Some(node) =
            gauges.awaited_node.as_ref().filter(|_| gauges.awaited_node != stats.gauges.awaited_node)
        {
            tracing::info!(
                "waiting for writes of node {node}, because the source applied them before it made its next changes"
            );
        }
        (stats.writers, stats.gauges, stats.stream_counters) = (gauges.writers, gauges, engine.counters());
        Ok(())
    }

    fn follow(&mut self, control: &Control, engine: &mut Engine) {
        if control.version > self.version {
            self.reload_settings(control, engine);
        }
        // The lease has yet to fetch the requests that this stream started with, and they may include a hold.
        engine.hold_at(if control.version < self.version { Some(Lsn::default()) } else { control.hold });
        if self.needs_restart {
            engine.stop_soon();
        }
    }

    fn reload_settings(&mut self, control: &Control, engine: &mut Engine) {
        let (old, new) = (self.tuning, self.options.tuning.with(&control.settings));
        let fixed_per_stream = |it: Tuning| (it.streaming, it.on_conflict, it.on_missing);
        self.needs_restart |= control.paused || fixed_per_stream(old) != fixed_per_stream(new);
        (self.tuning, self.version) = (new, control.version);

        let limits = |tuning| self.options.limits(tuning, self.slot, self.pgoutput, self.spare_origins);
        if limits(new) != limits(old) {
            engine.set_limits(limits(new));
        }
        if new.writers != old.writers {
            tracing::info!("going on with {} writer(s)", new.writers);
        }
    }
}
