//! Checks that a new subscription can create its slot or adopt an existing one, and finds where to start in that.

use pgbraid_core::restart::{Slot, SourceNow, check_slot};
use pgbraid_core::{Lsn, Problem};

use super::{Case, Findings};
use crate::catalog::builtin::{self, BuiltinSubscription};
use crate::pg::{Db, Kind, Result};

/// A slot that can be adopted.
pub struct Adoption {
    pub start: Lsn,
    /// The built-in subscription on the target that has read the slot so far, if any.
    pub builtin: Option<BuiltinSubscription>,
}

pub(super) fn check(
    case: &Case<'_>,
    slot: Option<&Slot>,
    now: Option<&SourceNow>,
    target: &mut Db,
    findings: &mut Findings,
) -> Result<Option<Adoption>> {
    let (options, name) = (case.options, case.slot());
    // A slot is adopted only if the user named it and asked for no copy.
    if options.create.slot.is_none() || !options.create.no_copy {
        findings.refuse(slot.map(|_| {
            Problem::new(format!(
                "the source already has a replication slot \"{name}\", which this target knows nothing of"
            ))
            .detail(
                "Another subscriber may use the slot, or this target may have been restored from a backup \
                 that is older than the subscription.",
            )
            .hint("Choose another --name, or drop the slot if nothing needs it.")
            .hint(format!("To go on from where it is, pass --slot {name} --no-copy and its --publication."))
        }));
        return Ok(None);
    }
    let Some(slot) = slot else {
        let problem = Problem::new(format!("the source has no replication slot \"{name}\" to adopt"))
            .detail("A new slot would start now, and skip all earlier changes.")
            .hint("Correct --slot. To start from now with a new slot, leave --slot out. The new slot gets its name from --name.");
        return Err(Kind::Refused.because(problem));
    };
    let refusal = |cause: String| Problem::new(format!("cannot adopt slot \"{name}\": {cause}"));
    if options.create.publications.is_empty() {
        findings.refuse(
            Problem::new(format!("adopting slot \"{name}\" needs --publication"))
                .detail("A publication made now would not cover the changes that the slot holds.")
                .hint("Pass the publications that the slot's previous subscriber used as --publication."),
        );
    }
    if options.copy_schema {
        findings.refuse(
            Problem::new(format!("--copy-schema cannot be used when adopting slot \"{name}\""))
                .hint("The target must already hold the tables as they were at the slot's LSN."),
        );
    }
    // Look for a built-in subscription first: if that is the slot's reader, its error has better advice.
    let builtin = builtin::find(target, name)?;
    if let Some(pid) = slot.active_pid {
        findings.refuse(refusal(format!("process {pid} is reading it")).hint("Stop its client first."));
    }
    let start = match (options.create.start_lsn, &builtin) {
        (Some(start), _) => start,
        (None, Some(builtin)) => builtin.applied(target)?.max(slot.confirmed).unwrap_or_default(),
        (None, None) => slot.confirmed.unwrap_or_default(),
    };
    check_slot(Some(slot), start).map_err(|gap| {
        Kind::Fatal.because(
            refusal(gap.to_string()).detail(gap.cause()).hint("Start a new subscription, with a copy."),
        )
    })?;
    if let Some(now) = now.filter(|now| start > now.wal_end) {
        let problem = refusal(format!("{start} is past the end of the source's WAL, {}", now.wal_end));
        findings.refuse(problem.hint("Correct --start-lsn or --source."));
    }
    Ok(Some(Adoption { start, builtin }))
}
