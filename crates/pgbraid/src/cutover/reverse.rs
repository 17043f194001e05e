//! The way back: a subscription of the same name, from the target to the source.
//!
//! Its publication and slot are made before writes stop, so the slot also collects the last changes that
//! pgbraid itself applies. The commit point records the target's WAL position, and the way back starts
//! there. That excludes those changes with no need for origins, and the old direction applies no more.
//! In here `both.source` is still the old side.

use pgbraid_core::cutover::{Gate, patterns, successor};
use pgbraid_core::restart::SourceIdentity;
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{TableName, array, ident, list};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::fence;
use super::plan::Partial;
use crate::catalog::fences;
use crate::catalog::publication;
use crate::check::{self, Findings};
use crate::options::Options;
use crate::pg::{Connections, Db, Kind, Result};
use crate::source::own_publication::{self, Selection};
use crate::source::slot;
use crate::source::snapshot::Snapshot;
use crate::state::{self, Phase, SlotKind, Subscription, origin, rels};

/// The name holds the token, so it is free even where both databases share a cluster.
pub fn slot_name(forward: &Subscription) -> String {
    format!("pgbraid_reverse_{}", successor(&forward.token))
}

/// `options` are those that the way back will be run with.
pub fn examine(
    options: &Options,
    forward: &Subscription,
    (tables, partial): (&[Published], &Partial<'_>),
    both: &mut Connections<'_>,
    findings: &mut Findings,
    interrupt: &Interrupt,
) -> Result<()> {
    let name = &forward.name;
    let impossible = |cause: String| Problem::new(format!("there can be no way back: {cause}"));
    let unequal = |cause: String| {
        impossible(cause)
            .detail(
                "It needs both sides to hold the same rows and columns, or it would overwrite or miss some.",
            )
            .hint("Leave --reverse out.")
    };
    findings.refuse(forward.append.then(|| unequal("the subscription was made with --append".into())));
    for (what, names) in [
        ("a row filter", &partial.rows),
        ("a column list", &partial.columns),
        ("a partial publish list", &partial.changes),
    ] {
        findings.refuse((!names.is_empty()).then(|| unequal(format!("{what} applies to {}", list(names)))));
    }
    let sql = "SELECT DISTINCT other.subscription FROM pgbraid.member ours JOIN pgbraid.member other USING (schema_name, table_name)
               JOIN pgbraid.subscription s ON s.name = other.subscription AND s.phase NOT IN ('switched', 'retired')
               WHERE ours.subscription = $1 AND other.subscription <> $1";
    let others: Vec<String> = both.target.column(sql, &[name])?;
    findings.refuse(
        (!others.is_empty())
            .then(|| unequal(format!("other subscriptions write to its tables: {}", list(&others)))),
    );
    if publication::exists(both.target, name)?
        && !own_publication::is_ours(both.target, name, &successor(&forward.token))?
    {
        let problem = impossible(format!("the target already has a publication \"{name}\""));
        findings.refuse(problem.hint("Rename it or drop it."));
    }
    if let Some(other) = state::load(both.source, name)?.filter(|other| other.phase != Phase::Retired) {
        let hint = match other.phase {
            Phase::Switched => {
                "Finish its cutover: run pgbraid cutover with --source and --target exchanged."
            }
            _ => "Drop that one first, or leave --reverse out.",
        };
        findings.refuse(
            impossible(format!("the source is itself the target of a subscription \"{name}\"")).hint(hint),
        );
    }

    let sql = "SELECT c.oid::int8 FROM unnest($1::name[], $2::name[]) wanted(schema, name)
               JOIN pg_namespace n ON n.nspname = schema JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = name";
    let names = || tables.iter().map(|table| &table.name);
    let oids: Vec<u32> = both
        .target
        .column(sql, &[&array(names().map(|it| &it.schema)), &array(names().map(|it| &it.table))])?;
    let family = fence::family(both.target, &oids)?;
    let leaves = family.iter().filter(|table| table.is_published).map(|table| &table.name).collect();
    let has_slot = slot::find(both.target, &slot_name(forward))?.is_some();
    let options = &mut options.clone();
    options.create.known_slots = vec![forward.slot.clone()];
    let back = check::way_back(options, both.target, (oids, &leaves), has_slot, interrupt);
    let explain = |problem: Problem| {
        Problem { message: format!("on the way back: {}", problem.message), ..problem }
            .detail("On the way back, the source is the new database and the target is the old one.")
    };
    findings.warnings.extend(back.warnings.into_iter().map(explain));
    findings.errors.extend(back.errors.into_iter().map(|error| error.map(explain)));
    Ok(())
}

/// Makes its publication and its slot, unless an earlier attempt has.
pub fn prepare(
    options: &Options,
    forward: &Subscription,
    tables: &[Published],
    target: &mut Db,
    interrupt: &Interrupt,
) -> Result<()> {
    let sorted = |tables: &[Published]| {
        let mut names: Vec<TableName> = tables.iter().map(|table| table.name.clone()).collect();
        names.sort();
        names
    };
    let (name, slot, wanted) = (&forward.name, slot_name(forward), sorted(tables));
    if slot::find(target, &slot)?.is_some_and(|slot| !slot.invalidated)
        && sorted(&publication::tables(target, std::slice::from_ref(name))?) == wanted
    {
        return Ok(());
    }
    discard(target, forward, interrupt)?;
    own_publication::create(target, name, &successor(&forward.token))?;
    own_publication::add_as_roots(target, name, &wanted)?;
    let snapshot = Snapshot::take(&options.source, interrupt).map_err(|error| match error.kind {
        Kind::Interrupted => error.map(|problem| {
            problem.detail(
                "It was creating a slot on the target, which waits for that server's open transactions.",
            )
        }),
        _ => error,
    })?;
    slot::keep(target, &snapshot.slot, &slot)
}

/// Removes what [`prepare`] has made.
pub fn discard(target: &mut Db, forward: &Subscription, interrupt: &Interrupt) -> Result<()> {
    slot::remove(target, &slot_name(forward), interrupt)?;
    own_publication::remove(target, &forward.name, &successor(&forward.token))
}

pub fn require_prepared(target: &mut Db, forward: &Subscription) -> Result<()> {
    let slot = slot_name(forward);
    if slot::find(target, &slot)?.is_some_and(|slot| !slot.invalidated)
        && own_publication::is_ours(target, &forward.name, &successor(&forward.token))?
    {
        return Ok(());
    }
    let problem =
        Problem::new(format!("the way back has lost its publication or its slot \"{slot}\" on the target"));
    Err(Kind::Fatal.because(problem))
}

/// The state that the way back starts with.
pub struct Reverse {
    subscription: Subscription,
    tables: Vec<Published>,
}

impl Reverse {
    /// It will take in the new tables that the old direction would have, and none that the target has now.
    pub fn describe(both: &mut Connections<'_>, forward: &Subscription) -> Result<Self> {
        let tables = match forward.own_publication {
            true => forward.tables.clone(),
            false => patterns_like(both.source, &forward.publications)?,
        };
        let selection = Selection::stored(&tables, &forward.excluded_tables, None);
        let others = own_publication::additions(both.target, &forward.name, &selection)?;
        let others = patterns(others.tables.iter().map(|table| &table.name).chain(&others.keyless));
        let sql = "SELECT system_identifier::text AS system, oid::int8 AS database,
                          ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8 AS timeline
                   FROM pg_control_system(), pg_database WHERE datname = current_database()";
        let source: SourceIdentity =
            both.target.row(sql, &[])?.ok_or_else(|| both.target.unexpected("no row"))?;
        let subscription = Subscription {
            token: successor(&forward.token),
            slot: slot_name(forward),
            publications: vec![forward.name.clone()],
            own_publication: true,
            tables,
            excluded_tables: [forward.excluded_tables.clone(), others].concat(),
            source,
            is_local_only: false,
            ..forward.clone()
        };
        Ok(Self { tables: publication::tables(both.target, &subscription.publications)?, subscription })
    }

    /// Lets it through the fence and writes its state, in place of that of a subscription that was cut over.
    pub fn establish(&self, source: &mut Db, forward: &Subscription, start: Lsn) -> Result<()> {
        let name = &forward.name;
        if let Some(mut fence) =
            fences::find(source, name, &forward.token)?.filter(|it| it.gate == Gate::Sealed)
        {
            fence.shift(source, Gate::Sealed, Gate::Reversed)?;
        }
        source.transaction(|db| {
            match state::load(db, name)? {
                Some(known) if known.token == self.subscription.token => return Ok(()),
                Some(known) if known.phase == Phase::Retired => {
                    origin::remove_all(db, name).and_then(|()| state::remove(db, name))?
                }
                _ => {}
            }
            state::insert(db, &self.subscription)?;
            state::insert_progress(db, name, SlotKind::Apply, start)?;
            rels::admit_copied(db, name, &self.tables, Lsn::default())?;
            state::set_phase(db, name, Phase::Following)
        })
    }
}

/// The patterns for `--table` that choose what these publications do.
fn patterns_like(source: &mut Db, publications: &[String]) -> Result<Vec<String>> {
    let (chosen, names) =
        ("(SELECT oid FROM pg_publication WHERE pubname = ANY ($1::name[]))", &array(publications));
    let sql = format!("SELECT EXISTS (SELECT FROM pg_publication WHERE puballtables AND oid IN {chosen})");
    if source.value(&sql, &[names])? {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT n.nspname AS schema, c.relname AS table FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
         WHERE c.oid IN (SELECT prrelid FROM pg_publication_rel WHERE prpubid IN {chosen})"
    );
    let listed: Vec<TableName> = source.rows(&sql, &[names])?;
    let sql = format!(
        "SELECT nspname FROM pg_namespace WHERE oid IN (SELECT pnnspid FROM {{schemas}} s WHERE pnpubid IN {chosen})"
    );
    let schemas: Vec<String> = source.column(&publication::for_version(&sql, source), &[names])?;
    Ok(patterns(&listed)
        .into_iter()
        .chain(schemas.iter().map(|schema| format!("{}.*", ident(schema))))
        .collect())
}
