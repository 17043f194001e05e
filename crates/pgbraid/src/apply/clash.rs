//! Deals with two rows that different nodes of a group have given one value of a unique or exclusion index.
//!
//! The user changes one of the rows, on any node. But the links are blocked at the first version of each row, and the
//! change is behind that. So a link asks its source whether the row that it cannot apply has been written since. If so,
//! it lets the version at hand lose, as if the later one had arrived first.
//!
//! The target then keeps an outdated version of the row until that write arrives. If a change in between needs a value
//! that the outdated version still has, that version is moved to `pgbraid.conflict`.

use pgbraid_core::apply::{Change, Effect, Row};
use pgbraid_core::group::{ClashingIndex, Keyed, NO_NODE, Stamp, time_literal};
use pgbraid_core::protocol::Tuple;
use pgbraid_core::relation::Table;
use pgbraid_core::text::{array, excerpt, join, list, literal, printable};
use pgbraid_core::{Lsn, Problem};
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
    commit: Lsn,
    index: &'a str,
}

impl<'a> Clash<'a> {
    pub fn of((change, index): &'a (Change, String)) -> Option<Self> {
        let Effect::Row(table, Row { new: Some(new), .. }) = &change.effect else { return None };
        Some(Self { table, keyed: Keyed::of(table)?, new, time: change.time, commit: change.commit, index })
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
        let held = |db: &mut Db| -> Result<Option<Stamp>> {
            let stamp = self.stamp(db, self.table.oid, &key)?;
            Ok(stamp.filter(|stamp| stamp.node == NO_NODE && stamp.time > self.time))
        };
        let Some(stamp) = held(db)? else { return Ok(false) };
        origin::mark_session(db, link)?;
        db.execute("BEGIN")?;
        ownership::assert_owner(db, link)?;
        let row = load::guarded(db, self.table, |db| self.read(db, &stamp))?;
        load::execute(db, self.table, &self.keyed.delete(&key))?;
        // The application may have written the row before it was locked. Closing the connection rolls back.
        if held(db)?.is_some() {
            let sql = format!(
                "INSERT INTO pgbraid.conflict (subscription, commit_lsn, relation, operation, resolution, key, lost, kept_at)
                 VALUES ($1, $2, $3, 'delete', '{REMOVED}', $4, ROW({row})::text, {})",
                time_literal(stamp.time)
            );
            let (key, name) = (self.show(&key), self.table.name.to_string());
            db.query(&sql, &[&link.name, &self.commit.to_string(), &name, &key])?;
            db.commit()?;
            tracing::info!(
                "{}",
                printable(&format!("the row {key} of {name} is absent until its later version arrives"))
            );
        }
        Ok(true)
    }

    /// The values of the row with the stamp's key, as SQL.
    fn read(&self, db: &mut Db, stamp: &Stamp) -> Result<String> {
        let (query, width) = (self.keyed.rows(std::slice::from_ref(stamp)), self.table.columns.len());
        let rows = db.execute(&privilege::select(&self.table.access, &query, &vec!["text"; 1 + width]))?;
        let value = |at| rows.get(0, at).map_or("NULL".into(), |bytes| literal(&db.charset.decode(bytes)));
        Ok(join((1..=width).filter(|_| !rows.is_empty()).map(value)))
    }

    fn show(&self, key: &[String]) -> String {
        format!("({})=({})", join(self.keyed.names()), excerpt(&join(key)))
    }

    /// Adds both rows and their nodes to the target's error. `peer` is the link's source.
    pub fn explain(&self, db: &mut Db, peer: &str, problem: Problem) -> Result<Problem> {
        let show = |key: &[String]| self.show(key);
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

pub const FIX_REACHES_ALL: &str = "Fix this on one node only, because the fix is replicated to all nodes. For the same reason, a DELETE \
     removes the row everywhere.";

/// The `resolution` in the record of an outdated row. Its `kept_at` is the time of the write that brings the row back.
const REMOVED: &str = "outdated-removed";

/// Fails if a link that is about to be dropped has yet to bring such a row back. The record would go with the link.
pub fn require_none_removed(db: &mut Db, link: &Subscription) -> Result<()> {
    let sql = "SELECT json_build_array(id, key || ' of ' || relation) FROM pgbraid.conflict JOIN pgbraid.progress USING (subscription)
               WHERE subscription = $1 AND lane = 'main' AND resolution = $2
                 AND kept_at > timestamptz '2000-01-01 00:00+00' + coalesce(last_commit_time, 0) * interval '1 us' ORDER BY id";
    let (ids, rows): (Vec<i64>, Vec<String>) =
        db.column::<(i64, String)>(sql, &[&link.name, REMOVED])?.into_iter().unzip();
    if ids.is_empty() {
        return Ok(());
    }
    let records = format!(
        "pgbraid.conflict WHERE subscription = {} AND id IN ({})",
        literal(&link.name),
        join(ids.iter().map(i64::to_string))
    );
    let problem =
        Problem::new(format!("these rows are absent until a later version arrives: {}", list(rows)))
            .hint("To see the earlier versions of these rows, run this on that node:")
            .run(format!("SELECT relation, lost FROM {records};"))
            .hint(
                "Insert the rows that you want to keep, with unique values that no other row has. Then run \
             this statement, and repeat the command:",
            )
            .run(format!("DELETE FROM {records};"));
    Err(Kind::Refused.because(problem))
}
