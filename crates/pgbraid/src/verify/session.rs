//! The connections of one run of `verify`.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use super::VerifyOptions;
use crate::pg::wait::WaitNotice;
use crate::pg::{Db, Kind, Lock, Result, Server, Side, SourceConnection, Target, sqlstate, wait};
use crate::privilege::scan::Scanner;
use crate::source::server;
use crate::state::{self, Phase, Subscription, install};

/// A reader gives up on a lock quickly and tries again, so that it is never part of a deadlock with apply.
const READING: [(&str, &str); 3] =
    [("lock_timeout", "20ms"), ("max_parallel_workers_per_gather", "0"), ("enable_tidscan", "on")];
const LOCK_POLL: Duration = Duration::from_millis(50);

pub struct Session {
    pub connector: Connector,
    pub subscription: Subscription,
    pub source_db: Db,
    /// This one connection has the hold and writes the repairs, so no repair can commit after the hold is lost.
    pub target_db: Db,
    /// For a link of a group, whether the rows that the target has written lately are not compared.
    pub(super) leaves_out_stamped: bool,
    /// For how long it has waited for such writes, which is no load on the servers.
    pub waited: Duration,
}

/// The part of a [`Session`] that threads can share, and with which they open their own connections.
pub struct Connector {
    pub options: VerifyOptions,
    pub stop: Interrupt,
    pub source: Server,
    pub target: Target,
    purpose: String,
}

impl Session {
    pub fn open(
        source: Server,
        target: Server,
        name: &str,
        options: VerifyOptions,
        stop: Interrupt,
    ) -> Result<Self> {
        let purpose = format!("verify {name}");
        let mut source_db = source.connect(&purpose, &stop)?;
        let other = SourceConnection { server: &source, db: &mut source_db };
        let (target, mut target_db) = Target::open(&target, Some(other), &purpose, &stop)?;
        let subscription = state::require(&mut target_db, name)?;
        if matches!(subscription.phase, Phase::Creating | Phase::Copying) {
            let problem = Problem::new(format!("subscription \"{name}\" has not finished its initial copy"));
            return Err(
                Kind::Refused.because(problem.hint("To wait until the copy has finished:").command("wait"))
            );
        }
        target_db.set(&[("synchronous_commit", "off"), ("lock_timeout", "200ms")])?;
        server::require_same(&mut source_db, &subscription.source, name)?;
        let connector = Connector { options, stop, source, target, purpose };
        Ok(Self {
            connector,
            subscription,
            source_db,
            target_db,
            leaves_out_stamped: false,
            waited: Duration::ZERO,
        })
    }

    /// Waits until no other repair runs. Two repairs would both insert a missing row that has no key.
    pub fn begin_repair(&mut self) -> Result<()> {
        let name = &self.subscription.name;
        self.subscription.require_not_group_link("repair")?;
        if self.subscription.is_local_only {
            let message = format!("cannot repair subscription \"{name}\": it has --origin none");
            let problem = Problem::new(message)
                .detail(
                    "With that option, it can be correct that the target has writes which the source \
                     lacks, and lacks some writes which the source has.",
                )
                .hint("Stop the writes to both, run verify without --repair, and fix the rows by hand.");
            return Err(Kind::Refused.because(problem));
        }
        if !self.connector.options.trust_table_owners {
            install::require_trusted_owner(&mut self.target_db)?;
        }
        let mut notice = WaitNotice::start();
        wait::until(&self.connector.stop, LOCK_POLL, || {
            notice.waiting_for("another repair of this subscription to end");
            Ok(Lock::Repair(name).try_take(&mut self.target_db)?.then_some(()))
        })
    }
}

impl Connector {
    pub fn scanner(&self, side: Side) -> Scanner {
        let server = if side == Side::Source { &self.source } else { self.target.server() };
        Scanner::new(server, self.purpose.clone(), self.options.trust_table_owners, &self.stop)
    }

    /// Opens a connection that reads tables.
    pub fn connect(&self, side: Side, interrupt: &Interrupt) -> Result<Db> {
        let mut db = match side {
            Side::Source => self.source.connect(&self.purpose, interrupt)?,
            Side::Target => self.target.connect(&self.purpose, interrupt)?,
        };
        db.set(&READING)?;
        // Lets the server end a scan whose client is gone. Not every platform has this setting.
        match db.set(&[("client_connection_check_interval", "1s")]) {
            Err(error) if !error.has_code(sqlstate::INVALID_PARAMETER_VALUE) => Err(error),
            _ => Ok(db),
        }
    }
}
