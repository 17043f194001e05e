//! The publication that pgbraid makes when the user names none.
//!
//! It lists tables by name, which needs no superuser. Publishing a table that has no replica
//! identity makes the application's UPDATEs fail, so such a table is never added as it is.

use pgbraid_core::Problem;
use pgbraid_core::text::{Pattern, TableName, ident, join, list, literal};

use crate::catalog::candidates::{self, Candidate, WithoutIdentity};
use crate::catalog::publication;
use crate::pg::{Db, Result, SHORT_LOCK_WAIT, sqlstate};
use crate::state::{Subscription, identity};

/// The most tables that one transaction adds. Each needs an entry in the server's lock table.
const TABLES_AT_ONCE: usize = 50;

/// What to do with a table that has no replica identity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Keyless {
    /// Set its replica identity to FULL
    Full,
    /// Leave it out
    Exclude,
}

impl Keyless {
    /// The value that the state stores.
    pub fn word(self) -> &'static str {
        if self == Self::Full { "full" } else { "exclude" }
    }
}

/// Which tables the publication is to hold.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    pub tables: Vec<Pattern>,
    pub excluded: Vec<Pattern>,
    pub keyless: Option<Keyless>,
}

impl Selection {
    pub fn has(&self, table: &Candidate) -> bool {
        let any = |patterns: &[Pattern]| patterns.iter().any(|pattern| table.matches(pattern));
        (self.tables.is_empty() || any(&self.tables)) && !any(&self.excluded)
    }

    /// The stored form of the patterns for `--table` and `--exclude-table`.
    pub fn texts(&self) -> (Vec<String>, Vec<String>) {
        let texts =
            |patterns: &[Pattern]| patterns.iter().map(|pattern| pattern.as_str().to_owned()).collect();
        (texts(&self.tables), texts(&self.excluded))
    }

    /// Parses the stored form. Its patterns were checked before they were stored.
    pub fn stored(tables: &[String], excluded: &[String], keyless: Option<&str>) -> Self {
        let parse = |texts: &[String]| texts.iter().filter_map(|text| text.parse().ok()).collect();
        let keyless = [Keyless::Full, Keyless::Exclude].into_iter().find(|it| Some(it.word()) == keyless);
        Self { tables: parse(tables), excluded: parse(excluded), keyless }
    }
}

/// Which tables the subscription's own publication is to list. Under `--follow-schema` it holds all, and lists none.
pub fn selection_of(subscription: &Subscription) -> Option<Selection> {
    let Subscription { own_publication, tables, excluded_tables, keyless, .. } = subscription;
    (*own_publication && !subscription.follows_schema)
        .then(|| Selection::stored(tables, excluded_tables, keyless.as_deref()))
}

/// The selected tables that the publication does not hold yet.
#[derive(Debug, Default)]
pub struct Additions {
    pub tables: Vec<Candidate>,
    /// The tables that lack a usable replica identity, and that the user has not chosen to leave out.
    pub keyless: Vec<TableName>,
    /// The tables in `keyless` for which REPLICA IDENTITY FULL would work.
    pub could_be_full: Vec<TableName>,
    /// The patterns that match no table.
    pub unmatched: Vec<String>,
}

impl Additions {
    pub fn unmatched_problem(&self) -> Option<Problem> {
        (!self.unmatched.is_empty()).then(|| {
            Problem::new(format!("no table on the source matches --table {}", list(&self.unmatched)))
                .hint("Write schema.table for a table outside the search path, and quote capital letters as in SQL.")
        })
    }

    pub fn keyless_problem(&self) -> Option<Problem> {
        (!self.keyless.is_empty()).then(|| {
            Problem::new(format!("these tables have no usable replica identity: {}", list(&self.keyless)))
                .detail("Publishing them as they are would make the application's UPDATEs and DELETEs on them fail.")
                .hint("Give each a primary key, or pass --keyless full to identify rows by all their columns,")
                .hint("or pass --keyless exclude to leave them out. --keyless full does not work for a table with virtual columns.")
        })
    }
}

pub fn additions(db: &mut Db, publication: &str, selection: &Selection) -> Result<Additions> {
    let candidates = candidates::all(db, publication)?;
    let unmatched =
        selection.tables.iter().filter(|pattern| !candidates.iter().any(|table| table.matches(pattern)));
    let unmatched = unmatched.map(|pattern| pattern.as_str().into()).collect();
    let mut additions = Additions { unmatched, ..Additions::default() };
    for table in candidates {
        if table.is_published || !selection.has(&table) {
            continue;
        }
        let takes_full =
            !table.has_virtual_column && (table.is_full || selection.keyless == Some(Keyless::Full));
        if table.has_identity || takes_full {
            additions.tables.push(table);
        } else if selection.keyless != Some(Keyless::Exclude) {
            if !table.has_virtual_column {
                additions.could_be_full.push(table.name.clone());
            }
            additions.keyless.push(table.name);
        }
    }
    Ok(additions)
}

/// Whether to publish stored generated columns. If they are not, PostgreSQL 18 refuses UPDATE under identity FULL.
pub fn sends_generated(db: &Db) -> bool {
    db.version() >= 180_000
}

/// Creates an empty publication, with a comment that holds the subscription's token.
pub fn create(db: &mut Db, name: &str, token: &str) -> Result<()> {
    let options = if sends_generated(db) { " WITH (publish_generated_columns = stored)" } else { "" };
    let (name, comment) = (ident(name), literal(&publication::own_comment(token)));
    let sql = format!("CREATE PUBLICATION {name}{options}; COMMENT ON PUBLICATION {name} IS {comment}");
    db.execute(&sql).map(drop).map_err(|error| error.context("cannot create a publication"))
}

pub fn add(db: &mut Db, name: &str, tables: &[Candidate]) -> Result<()> {
    for table in tables.iter().filter(|table| !table.has_identity && !table.is_full) {
        identity::set_full(db, &table.name)
            .map_err(|error| error.context(format!("cannot set the replica identity of {}", table.name)))?;
    }
    for tables in tables.chunks(TABLES_AT_ONCE) {
        let tables = join(tables.iter().map(|table| table.name.own_rows(false)));
        db.execute(&format!("{SHORT_LOCK_WAIT}; ALTER PUBLICATION {} ADD TABLE {tables}", ident(name))).map_err(|error| {
            let hint = "The role must own the tables. Otherwise have their owner make a publication, and pass --publication.";
            error.context("cannot add tables to the publication").hint_for(sqlstate::INSUFFICIENT_PRIVILEGE, hint)
        })?;
    }
    Ok(())
}

pub fn take_out(db: &mut Db, name: &str, tables: &[TableName]) -> Result<()> {
    for tables in tables.chunks(TABLES_AT_ONCE) {
        let tables = join(tables.iter().map(|table| table.own_rows(false)));
        db.execute(&format!("{SHORT_LOCK_WAIT}; ALTER PUBLICATION {} DROP TABLE {tables}", ident(name)))
            .map_err(|error| {
                error
                    .context("cannot take tables out of the publication")
                    .map(|it| it.hint("Run the same command again."))
            })?;
    }
    Ok(())
}

/// Keeps the application's updates working on the published tables that have lost their replica identity. Each gets
/// `FULL` if the user has chosen that, and otherwise leaves the publication.
pub fn restore_updates(db: &mut Db, subscription: &Subscription) -> Result<()> {
    let Some(selection) = selection_of(subscription) else { return Ok(()) };
    let mut first_error = None;
    for WithoutIdentity { name, has_virtual_column } in candidates::without_identity(db, &subscription.name)?
    {
        let (result, outcome) = match selection.keyless == Some(Keyless::Full) && !has_virtual_column {
            true => (identity::set_full(db, &name), "it now has REPLICA IDENTITY FULL"),
            false => {
                let sql = format!("ALTER PUBLICATION {} DROP TABLE ONLY {name}", ident(&subscription.name));
                let outcome = "it is taken out of the publication, so that the application can update it";
                (db.execute(&format!("{SHORT_LOCK_WAIT}; {sql}")).map(drop), outcome)
            }
        };
        let lost = format!("{name} has lost its replica identity");
        match result {
            Ok(()) => tracing::warn!("{}", Problem::new(format!("{lost}; {outcome}"))),
            Err(error) if error.code.is_none() => return Err(error),
            Err(error) => drop(
                first_error.get_or_insert(error.context(format!("{lost}, so the source refuses updates"))),
            ),
        }
    }
    first_error.map_or(Ok(()), Err)
}

/// Adds tables with `publish_via_partition_root`. Each must have a replica identity.
pub fn add_as_roots(db: &mut Db, name: &str, tables: &[TableName]) -> Result<()> {
    let name = ident(name);
    db.execute(&format!("ALTER PUBLICATION {name} SET (publish_via_partition_root = true)"))?;
    for tables in tables.chunks(TABLES_AT_ONCE) {
        let tables = join(tables.iter().map(|table| table.own_rows(false)));
        db.execute(&format!("ALTER PUBLICATION {name} ADD TABLE {tables}"))?;
    }
    Ok(())
}

/// Whether the publication is the one that was created for this token.
pub fn is_ours(db: &mut Db, name: &str, token: &str) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_publication WHERE pubname = $1 AND obj_description(oid, 'pg_publication') = $2)";
    db.value(sql, &[name, &publication::own_comment(token)])
}

/// Drops the publication, if it is the one that was created for this token.
pub fn remove(db: &mut Db, name: &str, token: &str) -> Result<()> {
    if is_ours(db, name, token)? {
        db.execute(&format!("DROP PUBLICATION {}", ident(name)))?;
    }
    Ok(())
}
