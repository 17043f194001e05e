//! Starts replication on a slot, after checking that the source can go on exactly where the target has stopped.

use pgbraid_core::Problem;
use pgbraid_core::restart::PgoutputOptions;
use pgbraid_core::tablesync::SubscriptionRel;
use pgbraid_pq::Interrupt;

use super::two_phase;
use crate::pg::{Connections, Db, Kind, Result, Server};
use crate::source::server::{self, TimelineGuard};
use crate::source::stream::Stream;
use crate::source::{continuity, slot};
use crate::state::ownership::ProgressEpoch;
use crate::state::{SlotKind, Subscription};

pub struct StreamStart<'a> {
    pub source: &'a Server,
    pub subscription: &'a Subscription,
    pub slot: SlotKind,
    pub rels: &'a [SubscriptionRel],
    pub interrupt: &'a Interrupt,
}

impl StreamStart<'_> {
    /// Only the apply slot's stream has the subscription's name, which is what makes it a synchronous standby.
    fn application_name(&self) -> String {
        match self.slot {
            SlotKind::Apply => self.subscription.name.clone(),
            SlotKind::TableSync => format!("pgbraid tablesync {}", self.subscription.name),
        }
    }

    /// Ends the walsender of the last stream, which can hold the slot for a long time after a link has died.
    pub fn terminate_earlier(&self, source: &mut Db, epoch: &ProgressEpoch) -> Result<()> {
        let Some(pid) = epoch.walsender else { return Ok(()) };
        slot::terminate_reader(
            source,
            &self.subscription.slot_of(self.slot),
            pid,
            &self.application_name(),
            self.interrupt,
        )
    }

    /// Starts the stream. If the slot is ahead of the progress row within its allowance, `epoch` moves there too.
    pub fn open(
        &self,
        both: &mut Connections<'_>,
        epoch: &mut ProgressEpoch,
        options: PgoutputOptions,
    ) -> Result<Stream> {
        let Self { subscription, rels, interrupt, .. } = *self;
        let (name, slot_name) = (&subscription.name, subscription.slot_of(self.slot));
        let mut replication = self.source.connect_for_replication(&self.application_name(), interrupt)?;
        let now = server::identify(&mut replication)?;
        if options.two_phase && now.identity.timeline != subscription.source.timeline {
            // A standby's copy of the slot may not know where two-phase decoding began. It would then send only the
            // name of a transaction that was prepared before that.
            continuity::require_same_history(subscription, rels, &now)?;
            two_phase::end(both, subscription, None, interrupt)?;
            continuity::require_history(both.target, subscription, rels, &now)?;
            return Err(Kind::Transient
                .because(Problem::new("two-phase decoding starts again on the source's new timeline")));
        }
        continuity::require_history(both.target, subscription, rels, &now)?;
        let guard = now
            .is_standby
            .then(|| self.source.connect_for_replication(&format!("pgbraid timeline {name}"), interrupt));
        let guard = guard.transpose()?.map(|db| TimelineGuard::new(db, now.identity.timeline));
        epoch.note_walsender(both.target, name, self.slot, replication.pid)?;
        if self.slot == SlotKind::Apply {
            continuity::require_slot(both.source, subscription, &slot_name, epoch.allowed)?;
            continuity::require_not_restored(both, &mut replication, subscription, rels, interrupt)?;
            slot::enable_failover(&mut replication, &slot_name, interrupt)?;
        }
        let stream = Stream::start(
            replication,
            guard,
            &slot_name,
            epoch.resume.map_or(epoch.lsn, |resume| resume.from.min(epoch.lsn)),
            &subscription.publications,
            options,
            interrupt,
        );
        // Until the stream holds the slot, someone else can move it. If the start has failed, this check also gives the
        // clearer error.
        let confirmed = continuity::require_slot(both.source, subscription, &slot_name, epoch.allowed)?;
        if epoch.resume.is_some_and(|resume| confirmed > resume.from) {
            return Err(Kind::Transient.because(Problem::new("the slot was moved while the stream started")));
        }
        epoch.move_to(both.target, name, self.slot, confirmed)?;
        stream
    }
}
