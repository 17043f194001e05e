//! Moves the target's sequences forward to the source's values, which the stream does not carry.

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::relation::{Access, Use};
use pgbraid_core::text::{TableName, array, ident, list};
use serde::Deserialize;

use crate::pg::{Connections, Db, Result, sqlstate};
use crate::privilege;
use crate::state::{Subscription, ownership};

/// The most sequences in one statement. Each takes an entry in the server's lock table.
const AT_ONCE: usize = 200;
/// A migration may have locked a sequence. Giving up long before the deadlock detector runs keeps that from ever
/// choosing the migration.
const SHORT_TRANSACTION: &str = "SET LOCAL lock_timeout = '20ms'; SET LOCAL synchronous_commit = off";

/// Each sequence goes by its name as SQL. Returns a warning if the role may not read some.
pub fn follow(both: &mut Connections<'_>, subscription: &Subscription) -> Result<Option<Problem>> {
    let sql = "SELECT json_build_array(seqrelid::int8, CASE WHEN NOT has_table_privilege(seqrelid, 'SELECT') THEN seqrelid::regclass::text END)
               FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = relnamespace
               WHERE relpersistence <> 't' AND (relpersistence = 'p' OR NOT pg_is_in_recovery()) AND nspname <> 'pgbraid' ORDER BY seqrelid";
    let sequences: Vec<(u32, Option<String>)> = both.source.column(sql, &[])?;
    let readable: Vec<u32> =
        sequences.iter().filter(|(_, closed)| closed.is_none()).map(|(oid, _)| *oid).collect();
    let read = "SELECT json_build_array(oid::regclass::text, value) FROM unnest($1::oid[]) oid, pg_sequence_last_value(oid) value 
                WHERE value IS NOT NULL AND oid::regclass::text ~ '\\.'";
    for oids in readable.chunks(AT_ONCE) {
        let values = briefly(both.source, |db| db.column(read, &[&array(oids)]))?;
        move_forward(both.target, subscription, &values)?;
    }
    let closed = list(sequences.iter().filter_map(|(_, name)| name.as_ref()));
    let problem = Problem::new(format!(
        "the values of these sequences are not followed, because they cannot be read: {closed}"
    ));
    Ok((!closed.is_empty()).then(|| problem.hint("This prints the grants:").command("check")))
}

/// Gives the default value if a sequence is locked or has just been dropped.
fn briefly<T: Default>(db: &mut Db, work: impl FnOnce(&mut Db) -> Result<T>) -> Result<T> {
    match db.transaction(|db| db.execute(SHORT_TRANSACTION).and_then(|_| work(db))) {
        Err(error)
            if error.has_code(sqlstate::LOCK_NOT_AVAILABLE) || error.has_code(sqlstate::INTERNAL_ERROR) =>
        {
            Ok(T::default())
        }
        outcome => outcome,
    }
}

fn move_forward(target: &mut Db, subscription: &Subscription, values: &[(String, i64)]) -> Result<()> {
    if values.is_empty() {
        return Ok(());
    }
    let sql = "SELECT json_build_array(name, value) FROM unnest($1::text[], $2::int8[]) given(name, value)
               JOIN pg_sequence ON seqrelid = (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, parse_ident(name) part
                                               WHERE (nspname, relname) = (part[1]::name, part[2]::name) AND has_schema_privilege(n.oid, 'USAGE'))
               WHERE CASE WHEN value BETWEEN seqmin AND seqmax AND has_table_privilege(seqrelid, 'SELECT') AND has_table_privilege(seqrelid, 'UPDATE')
                          THEN coalesce((value::numeric - pg_sequence_last_value(seqrelid)) * seqincrement > 0, true) END";
    let arrays = |values: &[(String, i64)]| {
        [array(values.iter().map(|it| &it.0)), array(values.iter().map(|it| it.1))]
    };
    briefly(target, |db| {
        let behind: Vec<(String, i64)> = db.column(sql, &arrays(values).each_ref().map(String::as_str))?;
        if behind.is_empty() {
            return Ok(());
        }
        ownership::assert_owner(db, subscription)?;
        let sql =
            "SELECT setval(name::regclass, value) FROM unnest($1::text[], $2::int8[]) given(name, value)";
        db.query(sql, &arrays(&behind).each_ref().map(String::as_str)).map(drop)
    })
}

/// A sequence that fills an integer column of a subscribed table.
#[derive(Deserialize)]
struct Filler {
    sequence: String,
    is_ascending: bool,
    oid: u32,
    table: TableName,
    column: String,
}

/// Moves each sequence past the values in the columns that it fills. Once the source is gone, the target can have rows
/// that are newer than the last values that [`follow`] has read.
pub fn pass_rows(target: &mut Db, subscription: &Subscription, trusts_owners: bool) -> Result<()> {
    let sql = "SELECT DISTINCT seqrelid::regclass::text AS sequence, seqincrement > 0 AS is_ascending, target::oid::int8 AS oid,
                      ARRAY[schema_name, table_name] AS table, attname AS column
               FROM pgbraid.member CROSS JOIN LATERAL (SELECT target::oid UNION SELECT relid FROM pg_partition_ancestors(target)) family(oid)
               CROSS JOIN LATERAL (
                 SELECT objid, refobjsubid FROM pg_depend
                 WHERE (classid, refclassid, refobjid) = ('pg_class'::regclass, classid, family.oid) AND deptype = 'i'
                 UNION
                 SELECT refobjid, adnum FROM pg_attrdef d JOIN pg_depend ON (classid, objid) = (d.tableoid, d.oid)
                 WHERE adrelid = family.oid AND refclassid = 'pg_class'::regclass AND pg_get_expr(adbin, adrelid) ~ '^nextval\\(.*::regclass\\)$'
               ) fills(sequence, number)
               JOIN pg_sequence ON seqrelid = fills.sequence
               JOIN pg_attribute ON (attrelid, attnum) = (family.oid, number) AND atttypid IN (20, 21, 23) AND attgenerated = ''
               WHERE subscription = $1";
    let fillers: Vec<Filler> = target.rows(sql, &[&subscription.name])?;
    let exposures: HashMap<u32, _> =
        privilege::exposures(target, &fillers.iter().map(|it| it.oid).collect::<Vec<_>>())?;
    for Filler { sequence, is_ascending, oid, table, column } in fillers {
        let Some(access): Option<Access> =
            exposures.get(&oid).and_then(|it| it.access(Use::Scan, trusts_owners).ok())
        else {
            continue;
        };
        let sql = format!(
            "SELECT {}({}) FROM ONLY {table}",
            if is_ascending { "max" } else { "min" },
            ident(&column)
        );
        let last: Option<i64> = briefly(target, |db| {
            privilege::enable(db, [&access])?;
            db.value(&privilege::select(&access, &sql, &["int8"]), &[])
        })?;
        move_forward(target, subscription, last.map(|value| (sequence, value)).as_slice())?;
    }
    Ok(())
}
