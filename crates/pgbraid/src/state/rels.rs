//! The subscription's tables, in `pgbraid.member`, which is like `pg_subscription_rel`.
//!
//! The number of statements in a call does not grow with the number of tables.

use pgbraid_core::Lsn;
use pgbraid_core::relation::Coverage;
use pgbraid_core::tablesync::{Admission, CopyMode, Published, SubscriptionRel, SyncState};
use pgbraid_core::text::array;

use crate::pg::{Db, Result};

const TABLE_ARRAYS: &str = "unnest($2::int8[], $3::text[], $4::text[], $5::text[], $6::bool[], $7::bool[], $8::text[]) g(oid, schema, name, entries, partial, uneven, sends)";
/// The row filter to assume for the table `g` if no copy has recorded one.
const UNKNOWN_FILTER: &str = "(g.sends !~ '(insert|update|delete) ')::text";
/// The target table that has the same name as the subscription rel `m`, unless another rel is bound to that table.
const SAME_NAMED_TARGET: &str = "(SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE (nspname, relname) = (m.schema_name::name, m.table_name::name)
      AND (c.oid = m.target OR c.oid NOT IN (SELECT target::oid FROM pgbraid.member WHERE subscription = $1 AND target IS NOT NULL)))";

pub fn load(db: &mut Db, subscription: &str) -> Result<Vec<SubscriptionRel>> {
    load_where(db, "true", &[subscription])
}

/// Those of the tables that are subscribed.
pub fn load_some(db: &mut Db, subscription: &str, oids: &[u32]) -> Result<Vec<SubscriptionRel>> {
    if oids.is_empty() {
        return Ok(Vec::new());
    }
    load_where(db, "source_oid = ANY ($2::int8[])", &[subscription, &array(oids)])
}

fn load_where(db: &mut Db, condition: &str, values: &[&str]) -> Result<Vec<SubscriptionRel>> {
    let sql = format!(
        "SELECT json_build_object('oid', source_oid, 'name', json_build_object('schema', schema_name, 'table', table_name), 'entries', entries, 'sends', sends,
                  'coverage', CASE WHEN uneven_filters THEN 'uneven_filters' WHEN partial THEN 'partial' ELSE 'whole' END) AS table,
                stage, target::oid::int8, copy, loads, extra_rows, start_lsn AS start, left_lsn AS left, resync,
                suspicion, compared_lsn AS compared,
                CASE WHEN target IS NULL OR EXISTS (SELECT FROM pg_class WHERE oid = target) THEN false
                     ELSE {SAME_NAMED_TARGET} IS NOT NULL END AS is_target_replaced
         FROM pgbraid.member m WHERE subscription = $1 AND {condition} ORDER BY source_oid"
    );
    db.rows(&sql, values)
}

/// Runs a statement that reads `tables` from [`TABLE_ARRAYS`]. `more` is the parameters from `$9` on.
fn with_tables<'a>(
    db: &mut Db,
    sql: &str,
    subscription: &str,
    tables: impl Iterator<Item = &'a Published> + Clone,
    more: &[&str],
) -> Result<()> {
    if tables.clone().next().is_none() {
        return Ok(());
    }
    let column = |each: &dyn Fn(&Published) -> String| array(tables.clone().map(each));
    let values = [
        subscription,
        &column(&|table| table.oid.to_string()),
        &column(&|table| table.name.schema.clone()),
        &column(&|table| table.name.table.clone()),
        &column(&|table| array(&table.entries)),
        &column(&|table| table.is_partial().to_string()),
        &column(&|table| (table.coverage == Coverage::UnevenFilters).to_string()),
        &column(&|table| array(&table.sends)),
    ];
    db.query(sql, &[&values, more].concat()).map(drop)
}

/// Adds tables in the state `waiting`, replacing any rows that they had.
pub fn admit(db: &mut Db, subscription: &str, admissions: &[Admission]) -> Result<()> {
    let tables = admissions.iter().map(|admission| &admission.table);
    let sql = format!(
        "WITH old AS (DELETE FROM pgbraid.member WHERE subscription = $1 AND source_oid = ANY ($2::int8[]) RETURNING source_oid AS oid, filter),
              shapes AS (DELETE FROM pgbraid.shape WHERE subscription = $1 AND source_oid = ANY ($2::int8[]))
         INSERT INTO pgbraid.member (subscription, source_oid, schema_name, table_name, entries, partial, uneven_filters, sends, stage, copy, target, filter)
         SELECT $1, oid, schema, name, entries::int8[], partial, uneven, sends::text[], 'waiting', copy, nullif(target, 0), coalesce(old.filter, {UNKNOWN_FILTER})
         FROM {TABLE_ARRAYS} JOIN unnest($2::int8[], $9::text[], $10::oid[]) a(oid, copy, target) USING (oid) LEFT JOIN old USING (oid)"
    );
    let modes = array(admissions.iter().map(|admission| admission.mode.word()));
    let targets = array(admissions.iter().map(|admission| admission.target.unwrap_or_default()));
    with_tables(db, &sql, subscription, tables, &[&modes, &targets])
}

/// Adds tables that the target holds already, as they were at `start`.
pub fn admit_copied(db: &mut Db, subscription: &str, tables: &[Published], start: Lsn) -> Result<()> {
    admit_ready(db, subscription, tables, start)?;
    bind_by_name(db, subscription)
}

/// Like [`admit_copied`], for a caller that binds the tables itself.
pub fn admit_ready(db: &mut Db, subscription: &str, tables: &[Published], start: Lsn) -> Result<()> {
    admit(db, subscription, &tables.iter().cloned().map(Admission::fresh).collect::<Vec<_>>())?;
    let oids: Vec<u32> = tables.iter().map(|table| table.oid).collect();
    advance(db, subscription, &oids, SyncState::Ready, start)
}

/// Binds each table that needs no copy, and has no target yet, to the target table of the same name.
pub fn bind_by_name(db: &mut Db, subscription: &str) -> Result<()> {
    let sql = format!(
        "UPDATE pgbraid.member m SET target = {SAME_NAMED_TARGET} WHERE subscription = $1 AND target IS NULL AND copy IS NULL AND {SAME_NAMED_TARGET} IS NOT NULL"
    );
    db.query(&sql, &[subscription]).map(drop)
}

/// Binds each source table to the target table that it is about to be copied into.
pub fn bind(db: &mut Db, subscription: &str, sources: &[u32], targets: &[u32]) -> Result<()> {
    let sql = "UPDATE pgbraid.member SET target = g.target FROM unnest($2::int8[], $3::oid[]) g(oid, target)
               WHERE subscription = $1 AND source_oid = g.oid";
    db.query(sql, &[subscription, &array(sources), &array(targets)]).map(drop)
}

pub fn refresh(db: &mut Db, subscription: &str, tables: &[Published]) -> Result<()> {
    let sql = format!(
        "UPDATE pgbraid.member SET schema_name = g.schema, table_name = g.name, entries = g.entries::int8[], left_lsn = NULL, partial = g.partial,
                                   uneven_filters = g.uneven, sends = g.sends::text[],
                                   filter = CASE WHEN filter = 'true' THEN {UNKNOWN_FILTER} ELSE filter END
         FROM {TABLE_ARRAYS} WHERE subscription = $1 AND source_oid = g.oid"
    );
    with_tables(db, &sql, subscription, tables.iter(), &[])
}

/// Runs the UPDATE or DELETE `head` on the rows of these tables. `more` is the parameters from `$3` on.
fn change_rows(db: &mut Db, head: &str, subscription: &str, oids: &[u32], more: &[&str]) -> Result<()> {
    if oids.is_empty() {
        return Ok(());
    }
    let sql = format!("{head} WHERE subscription = $1 AND source_oid = ANY ($2::int8[])");
    db.query(&sql, &[&[subscription, &array(oids)], more].concat()).map(drop)
}

pub fn remove(db: &mut Db, subscription: &str, oids: &[u32]) -> Result<()> {
    change_rows(db, "DELETE FROM pgbraid.shape", subscription, oids, &[])?;
    change_rows(db, "DELETE FROM pgbraid.member", subscription, oids, &[])
}

pub fn mark_left(db: &mut Db, subscription: &str, oids: &[u32], lsn: Lsn) -> Result<()> {
    change_rows(db, "UPDATE pgbraid.member SET left_lsn = $3", subscription, oids, &[&lsn.to_string()])
}

/// Records that the tables have missed changes, and must wait for a merge.
pub fn mark_outdated(db: &mut Db, subscription: &str, oids: &[u32]) -> Result<()> {
    let head = "UPDATE pgbraid.member SET stage = 'waiting', copy = coalesce(copy, 'merge')";
    change_rows(db, head, subscription, oids, &[])
}

/// Records that the tables are empty, and wait for a copy.
pub fn mark_emptied(db: &mut Db, subscription: &str, oids: &[u32]) -> Result<()> {
    let head = "UPDATE pgbraid.member SET stage = 'waiting', copy = 'fresh', loads = '{}', extra_rows = NULL, suspicion = NULL";
    change_rows(db, head, subscription, oids, &[])
}

/// Gives the subscribed tables the names that their target tables have now.
pub fn take_target_names(db: &mut Db, subscription: &str) -> Result<()> {
    let sql = "UPDATE pgbraid.member SET schema_name = nspname, table_name = relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
               WHERE subscription = $1 AND c.oid = target AND (schema_name, table_name) <> (nspname::text, relname::text)";
    db.query(sql, &[subscription]).map(drop)
}

/// Call it before a publication is replaced by another with no gap. The next refresh then copies no table again.
pub fn forget_entries(db: &mut Db, subscription: &str) -> Result<()> {
    db.query("UPDATE pgbraid.member SET entries = '{}' WHERE subscription = $1", &[subscription]).map(drop)
}

/// Records that the tablesync slot applies the tables' changes from `start` until their copy is made.
pub fn follow_until_copied(db: &mut Db, subscription: &str, oids: &[u32], start: Lsn) -> Result<()> {
    let head = "UPDATE pgbraid.member SET stage = 'joining', start_lsn = $3";
    change_rows(db, head, subscription, oids, &[&start.to_string()])
}

/// Records that the table's merge has found rows that only the target has, and waits for the user's decision.
pub fn mark_extra_rows(db: &mut Db, subscription: &str, oid: u32, count: u64) -> Result<()> {
    // The user may have decided while the merge ran.
    let head = "UPDATE pgbraid.member SET stage = 'waiting', extra_rows = CASE WHEN copy = 'merge' THEN $3::int8 END";
    change_rows(db, head, subscription, &[oid], &[&count.to_string()])
}

/// Records that the current transaction commits some of the table's copy.
pub fn note_load(db: &mut Db, subscription: &str, oid: u32) -> Result<()> {
    let head = "UPDATE pgbraid.member SET loads = loads || pg_current_xact_id()::xid::text::int8";
    change_rows(db, head, subscription, &[oid], &[])
}

pub fn forget_loads(db: &mut Db, subscription: &str, oid: u32) -> Result<()> {
    change_rows(db, "UPDATE pgbraid.member SET loads = '{}'", subscription, &[oid], &[])
}

/// Sets the tables' sync state. They must hold everything that commits before `start`.
pub fn advance(db: &mut Db, subscription: &str, oids: &[u32], stage: SyncState, start: Lsn) -> Result<()> {
    let head = "UPDATE pgbraid.member SET stage = $3, copy = NULL, loads = '{}', extra_rows = NULL, start_lsn = greatest(start_lsn, $4)";
    change_rows(db, head, subscription, oids, &[stage.word(), &start.to_string()])
}

/// The row filter of the table's last copy.
pub fn filter(db: &mut Db, subscription: &str, oid: u32) -> Result<String> {
    db.value(
        "SELECT filter FROM pgbraid.member WHERE subscription = $1 AND source_oid = $2",
        &[subscription, &oid.to_string()],
    )
}

pub fn set_filters(db: &mut Db, subscription: &str, tables: &[(u32, Option<&str>)]) -> Result<()> {
    let sql =
        "UPDATE pgbraid.member m SET filter = g.filter FROM unnest($2::int8[], $3::text[]) g(oid, filter)
               WHERE subscription = $1 AND source_oid = g.oid AND m.filter <> g.filter";
    let filters = array(tables.iter().map(|(_, filter)| filter.unwrap_or("true")));
    db.query(sql, &[subscription, &array(tables.iter().map(|(oid, _)| oid)), &filters]).map(drop)
}

/// Requests a new copy. It goes into the target tables that have the same names now, as the user has agreed.
///
/// Under `--append`, [`CopyMode::Replace`] means that the user has already deleted this source's rows.
pub fn request_resync(db: &mut Db, subscription: &str, oids: &[u32], mode: CopyMode) -> Result<()> {
    let head = format!(
        "UPDATE pgbraid.member m SET target = coalesce({SAME_NAMED_TARGET}, target), extra_rows = NULL,
           resync = CASE WHEN stage <> 'waiting' THEN $3 END, copy = CASE WHEN stage = 'waiting' THEN $3 ELSE copy END"
    );
    change_rows(db, &head, subscription, oids, &[mode.word()])
}

/// The target tables that a built-in subscription or another of pgbraid's writes to.
pub fn written_by_others(db: &mut Db, subscription: &str) -> Result<Vec<u32>> {
    let sql = "SELECT target::oid::int8 FROM pgbraid.member WHERE subscription <> $1 AND target IS NOT NULL
               UNION SELECT srrelid::int8 FROM pg_subscription_rel";
    db.column(sql, &[subscription])
}

/// Whether every table is ready, and none was copied after this LSN.
pub fn are_all_at(db: &mut Db, subscription: &str, lsn: Lsn) -> Result<bool> {
    let sql = "SELECT NOT EXISTS (SELECT FROM pgbraid.member WHERE subscription = $1 AND (stage <> 'ready' OR start_lsn > $2))";
    db.value(sql, &[subscription, &lsn.to_string()])
}

pub fn are_all_ready(db: &mut Db, subscription: &str) -> Result<bool> {
    let sql = "SELECT NOT EXISTS (SELECT FROM pgbraid.member WHERE subscription = $1 AND (stage <> 'ready' OR resync IS NOT NULL))";
    db.value(sql, &[subscription])
}

pub fn oids_in_state(rels: &[SubscriptionRel], stage: SyncState) -> Vec<u32> {
    rels.iter().filter(|rel| rel.stage == stage).map(|rel| rel.table.oid).collect()
}
