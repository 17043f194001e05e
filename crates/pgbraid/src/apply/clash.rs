//! Deals with two rows that different nodes of a group have given one value of a unique or exclusion index.
//!
//! The user changes one of the rows, on any node. But the links are blocked at the first version of each row, and the
//! change is behind that. So a link asks its source whether the row that it cannot apply has been written since. If so,
//! it lets the version at hand lose, as if the later one had arrived first.
//!
//! The target then keeps an outdated version of the row until that write arrives. If a change in between needs a value
//! that the outdated version still has, that version is removed.

use pgbraid_core::Problem;
use pgbraid_core::apply::{Change, Effect, Row};
use pgbraid_core::group::{ClashingIndex, Keyed, NO_NODE, Stamp, time_literal};
use pgbraid_core::protocol::Tuple;
use pgbraid_core::relation::Table;
use pgbraid_core::text::{array, excerpt, join, printable};
use pgbraid_pq::Interrupt;

use crate::pg::{Connections, Db, Kind, Result, Target};
use crate::state::{Subscription, origin, ownership};
use crate::{load, privilege};

/// A change in text format that an index of a group's table has refused.
pub struct Clash<'a> {
    table: &'a Table,
    keyed: Keyed<'a>,
    new: &'a Tuple,
    time: i64,
    index: &'a str,
}

impl<'a> Clash<'a> {
    pub fn of((change, index): &'a (Change, String)) -> Option<Self> {
        let Effect::Row(table, Row { new: Some(new), .. }) = &change.effect else { return None };
        Some(Self { table, keyed: Keyed::of(table)?, new, time: change.time, index })
    }

    fn stamp(&self, db: &mut Db, oid: u32, key: &[String]) -> Result<Option<Stamp>> {
        db.row(&self.keyed.stamps(oid, &self.keyed.has_key(key)), &[])
    }

    /// Returns whether the source has a later write to the row, to which the change now loses.
    pub fn yield_to_later(&self, both: &mut Connections<'_>, source_oid: u32) -> Result<bool> {
        let key = self.keyed.key_of(self.new, both.target.charset);
        let later = self.stamp(both.source, source_oid, &key)?.filter(|stamp| stamp.time > self.time);
        later.map_or(Ok(false), |later| {
            Ok(both.target.execute(&self.keyed.hold_place(&later))?.affected() == Some(1))
        })
    }

    /// Returns whether the row in the way was only waiting to be overwritten, and is now gone.
    pub fn remove_outdated(
        &self,
        target: &Target,
        link: &Subscription,
        interrupt: &Interrupt,
    ) -> Result<bool> {
        let db = &mut target.connect(&format!("control {}", link.name), interrupt)?;
        let Some(key) = self.row_in_the_way(db, &self.keyed.key_of(self.new, db.charset))? else {
            return Ok(false);
        };
        let is_outdated = |db: &mut Db| -> Result<bool> {
            let stamp = self.stamp(db, self.table.oid, &key)?;
            Ok(stamp.is_some_and(|stamp| stamp.node == NO_NODE && stamp.time > self.time))
        };
        if !is_outdated(db)? {
            return Ok(false);
        }
        origin::mark_session(db, link)?;
        db.execute("BEGIN")?;
        ownership::assert_owner(db, link)?;
        load::execute(db, self.table, &self.keyed.delete(&key))?;
        // The application may have written the row before it was locked. Closing the connection rolls back.
        if is_outdated(db)? {
            db.commit()?;
            let row =
                format!("({})=({}) of {}", join(self.keyed.names()), excerpt(&join(&key)), self.table.name);
            tracing::info!("the row {} is absent until its later version arrives", printable(&row));
        }
        Ok(true)
    }

    /// Adds both rows and their nodes to the target's error. `peer` is the link's source.
    pub fn explain(&self, db: &mut Db, peer: &str, problem: Problem) -> Result<Problem> {
        let show = |key: &[String]| format!("({})=({})", join(self.keyed.names()), excerpt(&join(key)));
        let when =
            |db: &mut Db, time| db.value::<String>(&format!("SELECT {}::text", time_literal(time)), &[]);
        let (key, here) = (
            self.keyed.key_of(self.new, db.charset),
            db.value::<String>("SELECT name FROM pgbraid.node", &[])?,
        );
        let mut problem = Problem { hint: Vec::new(), ..problem }.detail(format!(
            "Node {peer} wrote the row {} at {}.",
            show(&key),
            when(db, self.time)?
        ));
        let mut choices = format!("the row {} on node {peer}, or the other row on node {here}", show(&key));
        if let Some(other) = self.row_in_the_way(db, &key)? {
            let line = match self.stamp(db, self.table.oid, &other)?.filter(|stamp| stamp.node != NO_NODE) {
                Some(Stamp { node, time, .. }) => {
                    format!("Node {node} wrote the row {} at {}.", show(&other), when(db, time)?)
                }
                None => format!("Node {here} has the row {}.", show(&other)),
            };
            problem = problem.detail(line);
            choices =
                format!("the row {} on node {peer}, or the row {} on node {here}", show(&key), show(&other));
        }
        Ok(problem
            .hint(format!("Give one of the two rows another value with UPDATE: {choices}."))
            .hint(FIX_REACHES_ALL))
    }

    /// The key of the row that has the value. `None` if it cannot be found, for example by a column that is not sent.
    fn row_in_the_way(&self, db: &mut Db, own_key: &[String]) -> Result<Option<Vec<String>>> {
        let values = [self.index, &array(&self.table.family)];
        let Some(index) = db.row::<ClashingIndex>(include_str!("clashing_index.sql"), &values)? else {
            return Ok(None);
        };
        let sql = self.keyed.rows_in_the_way(&index, self.new, db.charset);
        let sql = privilege::select(&self.table.access, &sql, &vec!["text"; own_key.len()]);
        let rows = match db.transaction(|db| load::guarded(db, self.table, |db| db.execute(&sql))) {
            Err(error) if error.kind == Kind::Blocked => return Ok(None),
            outcome => outcome?,
        };
        let key = |row| {
            (0..own_key.len()).map(|at| db.charset.decode(rows.get(row, at).unwrap_or_default())).collect()
        };
        Ok((0..rows.len()).map(key).find(|key: &Vec<String>| key != own_key))
    }
}

pub const FIX_REACHES_ALL: &str = "A fix on one node reaches all nodes, so one is enough. For the same reason, a DELETE removes the row everywhere.";
