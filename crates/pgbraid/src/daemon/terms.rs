//! Chooses how a stream is read, from the options and from what earlier streams have met.

use pgbraid_core::Lsn;
use pgbraid_core::membership::{Member, Stage};
use pgbraid_core::pgoutput::Format;

use super::lane::Course;
use crate::context::{Context, Streaming};
use crate::source::stream::{Manner, ORIGIN_FILTER};
use crate::target::state::{Lane, Subscription};

/// How one stream is read.
pub struct Terms {
    pub manner: Manner,
    /// The commit LSN of the transaction to skip.
    pub skip: Option<Lsn>,
    /// The position from which the stream applies to every ready table.
    pub agreed: Lsn,
    /// Where it ends, because its work is done or better terms are possible.
    pub until: Option<Lsn>,
}

/// What a lane has learned from its streams.
#[derive(Default)]
pub struct Lessons {
    pub needs_text: bool,
    /// The commit LSN of a transaction that failed, and is to be applied in source order.
    pub suspect: Option<Lsn>,
    /// The lane is recorded as blocked, until it has passed the transaction with this commit LSN.
    pub blocked_at: Option<Lsn>,
    /// The position of a prepared transaction that is skipped because the source has rolled it back.
    pub void: Option<Lsn>,
    /// Up to here transactions are read at their commit, and not while they run.
    pub whole_until: Lsn,
    /// Up to here prepared transactions are too.
    pub plain_until: Lsn,
}

/// The position from which all ready tables show the source at one moment.
pub fn agreed(members: &[Member]) -> Lsn {
    members
        .iter()
        .filter(|member| member.stage == Stage::Ready)
        .map(|member| member.start)
        .max()
        .unwrap_or_default()
}

impl Lessons {
    pub fn terms(
        &self,
        context: &Context,
        (lane, course): (Lane, &Course<'_>),
        position: Lsn,
        version: u32,
    ) -> Terms {
        let (options, is_main) = (&context.options, lane == Lane::Main);
        let ahead = |hurdle: Lsn| Some(hurdle).filter(|&hurdle| hurdle > position);
        let skip =
            context.subscription.skip_lsn.into_iter().chain(self.void).filter(|&skip| skip >= position).min();
        // A link needs each change's commit time. An older source cannot filter by origin, and may not name it in time.
        let Subscription { is_local_only, ref peer, .. } = context.subscription;
        let at_commit = peer.is_some() || (is_local_only && version < ORIGIN_FILTER);
        let wants_two_phase = is_main && options.two_phase && !at_commit;
        let is_troubled = self.suspect.or(skip).is_some();
        let agreed = agreed(course.members);
        let whole_until = ahead(self.whole_until);
        let plain_until = ahead(self.plain_until.max(agreed)).filter(|_| wants_two_phase);
        let hurdles = [self.suspect, skip, self.blocked_at].into_iter().flatten().map(Lsn::next);
        let manner = Manner {
            format: if self.needs_text || is_troubled { Format::Text } else { Format::Binary },
            streaming: is_main
                && options.streaming != Streaming::Off
                && !is_troubled
                && !at_commit
                && whole_until.is_none(),
            two_phase: wants_two_phase && plain_until.is_none(),
            is_local_only: is_local_only && version >= ORIGIN_FILTER,
        };
        Terms {
            manner,
            skip,
            agreed,
            until: hurdles.chain(course.until).chain(whole_until).chain(plain_until).min(),
        }
    }
}
