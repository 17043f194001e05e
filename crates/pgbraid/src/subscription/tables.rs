//! `pgbraid tables`: changes the publications or the table patterns of a subscription.
//!
//! The change is stored while the daemon is paused. Its next refresh then copies the new tables and lets the others go.

use std::time::Duration;

use hashbrown::{HashMap, HashSet};
use pgbraid_core::Problem;
use pgbraid_core::tablesync::{Published, carried_over};
use pgbraid_core::text::{TableName, list};
use pgbraid_pq::Interrupt;

use super::requests;
use crate::catalog::{candidates, publication};
use crate::options::Options;
use crate::pg::wait::{self, WaitNotice};
use crate::pg::{Connections, Kind, Lock, Result, Servers, Side};
use crate::source::{own_publication, server, slot};
use crate::state::{self, Phase, Subscription, identity, rels};
use crate::tablesync::TableCopy;
use crate::tablesync::matching::Matches;

const POLL: Duration = Duration::from_millis(20);

pub struct TableChange {
    pub added: Vec<TableName>,
    pub removed: Vec<TableName>,
    /// What the user has to decide about added tables that already hold rows on the target.
    pub occupied: Option<Problem>,
    old: Subscription,
    new: Subscription,
    /// The tables of the new publications when the change was planned. Empty for an own publication.
    published: Vec<Published>,
}

impl TableChange {
    /// Works out what would change, and fails if the daemon could not take the new tables. A list of patterns that the
    /// options leave out stays as it is, unless `resets` is set.
    pub fn plan(
        options: &Options,
        resets: bool,
        servers: &Servers,
        both: &mut Connections<'_>,
    ) -> Result<Self> {
        let old = require_changeable(options, both)?;
        let (selection, mut new) = (&options.create.selection, old.clone());
        let refuse = |problem: Option<Problem>| problem.map_or(Ok(()), |it| Err(Kind::Refused.because(it)));
        let (published, added, removed): (_, Vec<(u32, TableName)>, Vec<TableName>);
        if old.own_publication {
            let (tables, excluded) = selection.texts();
            for (stored, given) in [(&mut new.tables, tables), (&mut new.excluded_tables, excluded)] {
                if resets || !given.is_empty() {
                    *stored = given;
                }
            }
            new.keyless = selection.keyless.map(|it| it.word().into()).or(new.keyless);
            let selection = own_publication::selection_of(&new).expect("it lists its tables");
            let additions = own_publication::additions(both.source, &old.name, &selection)?;
            refuse(additions.unmatched_problem().or(additions.keyless_problem()))?;
            let listed = candidates::all(both.source, &old.name)?.into_iter().filter(|it| it.is_published);
            removed = listed.filter(|table| !selection.has(table)).map(|table| table.name).collect();
            (published, added) =
                (Vec::new(), additions.tables.into_iter().map(|it| (it.oid, it.name)).collect());
        } else {
            new.publications.clone_from(&options.create.publications);
            refuse(publication::find_missing(both.source, &new.publications)?)?;
            published = publication::tables(both.source, &new.publications)?;
            let mut known: HashMap<u32, TableName> = rels::load(both.target, &old.name)?
                .into_iter()
                .map(|it| (it.table.oid, it.table.name))
                .collect();
            added = published
                .iter()
                .filter(|it| known.remove(&it.oid).is_none())
                .map(|it| (it.oid, it.name.clone()))
                .collect();
            removed = known.into_values().collect();
        }
        let (oids, added): (Vec<u32>, _) = added.into_iter().unzip();
        let mut matches = Matches::of(&TableCopy::new(servers, &new, options.copy()), both, &oids, &[])?;
        let mismatched = std::mem::take(&mut matches.mismatched);
        let first = mismatched.into_iter().find(|table| !(options.copy_schema && table.is_missing()));
        refuse(first.map(|mut table| {
            table.improve_hint(both, None);
            table.problem.detail("The subscription was not changed.")
        }))?;
        if !new.append {
            matches.reject_occupied(&new.name, both.target)?;
        }
        let occupied = matches.mismatched.pop().map(|table| table.problem);
        Ok(Self { added, removed, occupied, old, new, published })
    }

    /// Returns whether the subscription was paused before, and so still is.
    pub fn carry_out(&self, both: &mut Connections<'_>, deadline: &Interrupt) -> Result<bool> {
        let (name, unchanged) = (&self.old.name, "The subscription was not changed.");
        if self.depends_on_earlier_catalog() {
            self.pass_earlier_transactions(both, deadline).map_err(|error| match error.kind {
                Kind::Interrupted => {
                    let problem = Problem::new("the subscription has not reached the new publications in time")
                        .detail("The source decodes each change with the publications as they were at the \
                             time of that change, so the subscription has to catch up first.")
                        .detail(unchanged)
                        .hint("End old transactions on the source, and check that the daemon is running and not blocked:");
                    Kind::TimedOut.because(problem.command(format!("status --name {name}")))
                }
                _ => error,
            })?;
        }
        let was_paused = state::require(both.target, name)?.paused;
        let outcome = requests::pause(both.target, name, deadline).and_then(|_| self.store(both));
        if !was_paused {
            requests::resume(both.target, name).map_err(|error| {
                error.map(|it| {
                    it.detail("The subscription may still be paused.")
                        .hint("Run this command again, and then:")
                        .command("resume")
                })
            })?;
        }
        outcome.map(|()| was_paused).map_err(|error| match error.kind {
            Kind::TimedOut => error.map(|it| Problem::new(it.message).detail(unchanged)),
            _ => error,
        })
    }

    /// pgoutput reads the publications as of each change. It fails for good at a change from before a publication's
    /// creation, and leaves out a change from before its table was added.
    ///
    /// That also holds if a publication is only taken off the list: a table may have moved from it to one that stays.
    fn depends_on_earlier_catalog(&self) -> bool {
        let [old, new] = [&self.old, &self.new].map(|it| it.publications.iter().collect::<HashSet<_>>());
        old != new
    }

    fn pass_earlier_transactions(&self, both: &mut Connections<'_>, deadline: &Interrupt) -> Result<()> {
        if both.source.connection.reported(c"in_hot_standby") == "on" {
            let problem =
                Problem::new("a standby cannot tell when the transactions that are open now have ended");
            return Err(Kind::Refused.because(
                problem.hint(format!("For this command, point {} at the primary.", Side::Source.flag())),
            ));
        }
        let next: String = both.source.value("SELECT pg_current_xact_id()::text", &[])?;
        let mut notice = WaitNotice::start();
        wait::until(deadline, POLL, || {
            notice.waiting_for("the source's open transactions to end");
            let sql = "SELECT pg_snapshot_xmin(pg_current_snapshot()) > $1::xid8";
            Ok(both.source.value::<bool>(sql, &[&next])?.then_some(()))
        })?;
        let (mark, mut notice) = (server::mark(both.source)?, WaitNotice::start());
        wait::until(deadline, POLL, || {
            notice.waiting_for(format_args!("the subscription to reach {mark}"));
            let sql =
                "SELECT bool_and(CASE WHEN resume_until > lsn THEN resume_from ELSE lsn END >= $2::pg_lsn)
                       FROM pgbraid.progress WHERE subscription = $1";
            let is_applied: bool = both.target.value(sql, &[&self.old.name, &mark.to_string()])?;
            let is_confirmed =
                slot::find(both.source, &self.old.slot)?.is_none_or(|it| it.confirmed >= Some(mark));
            Ok((is_applied && is_confirmed).then_some(()))
        })
    }

    /// If this is cut short, the same command stores the rest.
    fn store(&self, both: &mut Connections<'_>) -> Result<()> {
        let name = &self.old.name;
        let before = publication::tables(both.source, &self.old.publications)?;
        both.target.transaction(|db| {
            let kept = carried_over(&rels::load(db, name)?, &before, &self.published);
            rels::refresh(db, name, &kept)?;
            state::set_tables(db, &self.new)
        })?;
        if self.old.own_publication && !self.removed.is_empty() {
            own_publication::take_out(both.source, name, &self.removed)?;
            identity::restore(both.source)?;
        }
        Ok(())
    }
}

fn require_changeable(options: &Options, both: &mut Connections<'_>) -> Result<Subscription> {
    let name = &options.name;
    let is_alone = Lock::Cutover(name).try_take(both.target)?;
    let subscription = state::require(both.target, name)?;
    subscription.require_not_group_link("change the tables of")?;
    server::require_same(both.source, &subscription.source, name)?;
    let cannot =
        |cause: &str| Problem::new(format!("cannot change the tables of subscription \"{name}\": {cause}"));
    let problem = match (
        subscription.phase,
        subscription.own_publication,
        options.create.publications.is_empty(),
    ) {
        _ if !is_alone => {
            cannot("a cutover or another change of its tables is running").hint("Let it end first.")
        }
        (Phase::Switched | Phase::Retired, ..) => cannot("it is cut over"),
        (Phase::Creating | Phase::Copying, ..) => cannot("its initial copy has not finished")
            .hint("To wait until the copy has finished:")
            .command("wait"),
        _ if subscription.follows_schema => {
            cannot("it follows the schema, so it always includes every table")
                .hint("To choose tables, first restart the daemon with --no-follow-schema.")
        }
        (_, true, false) => cannot("it has a publication of its own")
            .hint("Choose its tables with --table and --exclude-table, or make a second subscription."),
        (_, false, true) => cannot("it follows publications that you created").hint(format!(
            "Pass --publication with the complete list of publications to follow. The current list is: {}.",
            list(&subscription.publications)
        )),
        _ => return Ok(subscription),
    };
    Err(Kind::Refused.because(problem))
}
