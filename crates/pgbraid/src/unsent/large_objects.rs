//! Makes the target's large objects equal to the source's, with their owners, grants and comments.
//!
//! The first pass compares them all. A later pass looks only at those with a row that is newer than the pass before,
//! if the role may read `pg_largeobject`.

use hashbrown::{HashMap, HashSet};
use pgbraid_core::Problem;
use pgbraid_core::text::{array, list};
use serde::Deserialize;

use crate::pg::{Connections, Db, Kind, Result};
use crate::state::carried::{self, Carried};

/// The most objects in one transaction. Each takes an entry in the target's lock table.
const AT_ONCE: usize = 500;
const PIECE_BYTES: u64 = 1 << 20;
/// The pieces in one statement add up to about this much.
const STATEMENT_BYTES: u64 = 4 << 20;

#[derive(Deserialize, PartialEq, Eq)]
struct LargeObject {
    oid: u32,
    size: u64,
    hash: String,
    properties: String,
}

pub struct LargeObjects {
    subscription: String,
    /// The target's objects that are copies of the source's.
    copies: HashSet<u32>,
    /// The oldest transaction on the source whose changes the last pass may have missed.
    horizon: Option<String>,
}

fn oids(db: &mut Db) -> Result<HashSet<u32>> {
    Ok(db
        .value::<Vec<u32>>("SELECT ARRAY(SELECT oid::int8 FROM pg_largeobject_metadata)", &[])?
        .into_iter()
        .collect())
}

fn commented(db: &mut Db) -> Result<HashSet<u32>> {
    let sql = "SELECT objoid::int8 FROM pg_description WHERE classoid = 'pg_largeobject'::regclass";
    Ok(db.column(sql, &[])?.into_iter().collect())
}

fn describe(db: &mut Db, oids: &[u32]) -> Result<Vec<LargeObject>> {
    db.rows(include_str!("large_objects.sql"), &[&array(oids), &PIECE_BYTES.to_string()])
}

/// Whether a pass after the first can find the changed objects without reading them all.
pub fn finds_changes(source: &mut Db) -> Result<bool> {
    source.value("SELECT has_table_privilege('pg_largeobject', 'SELECT')", &[])
}

fn overwrite_problem(oids: &[u32]) -> Problem {
    Problem::new(format!("the target has other large objects with the source's OIDs: {}", list(oids)))
        .hint("If they are not needed, run this on the target:")
        .run(format!(
            "SELECT lo_unlink(unnest('{}'::oid[]));",
            array(oids.iter().take(AT_ONCE)).replace('"', "")
        ))
}

impl LargeObjects {
    pub fn new(subscription: &str, carried: &Carried) -> Self {
        let copies = carried.keys().filter_map(|it| it.parse().ok()).collect();
        Self { subscription: subscription.into(), copies, horizon: None }
    }

    /// Fails if a copy would overwrite an object that only the target has. An earlier copy that somebody has written to
    /// counts as the target's own from here on.
    pub fn require_replaceable(&mut self, both: &mut Connections<'_>, carried: &Carried) -> Result<()> {
        let proof = |oid: u32| carried.get(&oid.to_string())?.as_ref();
        let earlier: Vec<u32> = self.copies.iter().copied().filter(|&oid| proof(oid).is_some()).collect();
        for oids in earlier.chunks(AT_ONCE) {
            for object in describe(both.target, oids)?.iter().filter(|it| proof(it.oid) != Some(&it.hash)) {
                self.copies.remove(&object.oid);
            }
        }
        let (ours, theirs) = (oids(both.source)?, oids(both.target)?);
        let mut shared: Vec<u32> =
            ours.intersection(&theirs).filter(|oid| !self.copies.contains(*oid)).copied().collect();
        shared.sort_unstable();
        let mut others = Vec::new();
        for oids in shared.chunks(AT_ONCE) {
            let ours = describe(both.source, oids)?;
            let is_other =
                |it: &LargeObject| ours.iter().any(|ours| ours.oid == it.oid && ours.hash != it.hash);
            others.extend(describe(both.target, oids)?.into_iter().filter(is_other).map(|it| it.oid));
        }
        if others.is_empty() { Ok(()) } else { Err(Kind::Blocked.because(overwrite_problem(&others))) }
    }

    /// The source's objects that were written since the last pass began, if that can be known.
    fn written(&self, source: &mut Db) -> Result<Option<Vec<u32>>> {
        // The age of a very old row has wrapped around, and is then outside this range but for a rare accident.
        let sql = "SELECT ARRAY(SELECT DISTINCT oid::int8 FROM (
                     SELECT loid, xmin FROM pg_largeobject UNION ALL SELECT oid, xmin FROM pg_largeobject_metadata
                     UNION ALL SELECT objoid, xmin FROM pg_description WHERE classoid = 'pg_largeobject'::regclass) version(oid, xid)
                   WHERE age(xid) BETWEEN 0 AND (SELECT age($1::xid)))";
        self.horizon.as_ref().map(|horizon| source.value(sql, &[horizon])).transpose()
    }

    /// Makes one pass, and returns how many objects the source has.
    pub fn copy(&mut self, both: &mut Connections<'_>) -> Result<usize> {
        let horizon: String =
            both.source.value("SELECT xid(pg_snapshot_xmin(pg_current_snapshot()))::text", &[])?;
        let present = oids(both.source)?;
        let mut due: Vec<u32> = match self.written(both.source)? {
            Some(written) => {
                let uncommented = &commented(both.target)? - &commented(both.source)?;
                written.into_iter().chain(uncommented).filter(|oid| present.contains(oid)).collect()
            }
            None => present.iter().copied().collect(),
        };
        due.sort_unstable();
        due.dedup();
        let gone: Vec<u32> = self.copies.difference(&present).copied().collect();
        for oids in gone.chunks(AT_ONCE) {
            both.target.transaction(|db| {
                unlink(db, oids).and_then(|()| carried::remove(db, &self.subscription, oids))
            })?;
            oids.iter().for_each(|oid| _ = self.copies.remove(oid));
        }
        for oids in due.chunks(AT_ONCE) {
            let Connections { source, target } = both;
            let copied = source.transaction(|source| {
                source.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")?;
                target.transaction(|target| self.copy_some(source, target, oids))
            });
            self.copies.extend(copied.map_err(|error| error.context("cannot copy the large objects"))?);
        }
        self.horizon = finds_changes(both.source)?.then_some(horizon);
        Ok(present.len())
    }

    /// Returns those of the objects that the target has afterwards.
    fn copy_some(&self, source: &mut Db, target: &mut Db, oids: &[u32]) -> Result<Vec<u32>> {
        // The commit point makes these commits durable.
        target.execute("SET LOCAL synchronous_commit = off")?;
        let theirs: HashMap<u32, LargeObject> =
            describe(target, oids)?.into_iter().map(|it| (it.oid, it)).collect();
        let ours = describe(source, oids)?;
        let is_other = |it: &&LargeObject| {
            !self.copies.contains(&it.oid) && theirs.get(&it.oid).is_some_and(|theirs| theirs.hash != it.hash)
        };
        let others: Vec<u32> = ours.iter().filter(is_other).map(|it| it.oid).collect();
        if !others.is_empty() {
            return Err(Kind::Blocked.because(overwrite_problem(&others)));
        }
        let differing: Vec<&LargeObject> = ours.iter().filter(|it| theirs.get(&it.oid) != Some(it)).collect();
        let replaced: Vec<u32> = differing.iter().map(|it| it.oid).collect();
        unlink(target, &replaced)?;
        target.query("SELECT count(lo_create(oid)) FROM unnest($1::oid[]) oid", &[&array(&replaced)])?;
        let (mut pieces, mut bytes) = (Vec::new(), 0);
        for object in &differing {
            for at in (0..object.size).step_by(PIECE_BYTES as usize) {
                pieces.push((object.oid, at));
                bytes += PIECE_BYTES.min(object.size - at);
                if bytes >= STATEMENT_BYTES {
                    copy_pieces(source, target, &std::mem::take(&mut pieces))?;
                    bytes = 0;
                }
            }
        }
        copy_pieces(source, target, &pieces)?;
        target.execute_grants(&differing.iter().map(|it| &*it.properties).collect::<String>())?;
        let copied: Vec<(u32, &str)> = ours.iter().map(|it| (it.oid, &*it.hash)).collect();
        carried::add_large_objects(target, &self.subscription, &copied)?;
        Ok(ours.iter().map(|it| it.oid).collect())
    }
}

fn unlink(db: &mut Db, oids: &[u32]) -> Result<()> {
    db.query(
        "SELECT count(lo_unlink(oid)) FROM pg_largeobject_metadata WHERE oid = ANY ($1::oid[])",
        &[&array(oids)],
    )
    .map(drop)
}

/// Each piece is given by its object and its offset.
fn copy_pieces(source: &mut Db, target: &mut Db, pieces: &[(u32, u64)]) -> Result<()> {
    let (oids, offsets) = (array(pieces.iter().map(|it| it.0)), array(pieces.iter().map(|it| it.1)));
    let sql = format!(
        "SELECT ARRAY(SELECT lo_get(oid, at, {PIECE_BYTES}) FROM unnest($1::oid[], $2::int8[]) piece(oid, at))"
    );
    let rows = source.query(&sql, &[&oids, &offsets])?;
    let contents = String::from_utf8_lossy(rows.get(0, 0).unwrap_or_default());
    let sql = "SELECT count(lo_put(oid, at, bytes)) FROM unnest($1::oid[], $2::int8[], $3::bytea[]) piece(oid, at, bytes)";
    target.query(sql, &[&oids, &offsets, &contents]).map(drop)
}
