//! Checks what `--follow-schema` needs, and refuses the choices with which it could not be right.

use pgbraid_core::Problem;
use pgbraid_core::text::{array, ident, list};

use super::{CheckedDb, Findings, with_fix};
use crate::catalog::publication;
use crate::ddl::capture::{self, Presence};
use crate::options::{FollowSchema, Options};
use crate::pg::{Connections, Db, Result, Side};
use crate::source::own_publication::{self, Keyless, Selection};
use crate::state::Subscription;

/// Logs every finding about switching the option on for an existing subscription, and fails if one is an error.
pub fn before_following(
    options: &Options,
    subscription: &Subscription,
    both: &mut Connections<'_>,
) -> Result<()> {
    let mut findings = Findings::default();
    check(options, Some(subscription), &mut CheckedDb::of(both.source)?, &mut findings)?;
    check_roles(both, &mut findings)?;
    findings.enforce()
}

/// Makes the choices for a new subscription of `pgbraid clone` that the user has not made: `--keyless full`, and to
/// follow the schema. Returns why the schema cannot be followed, if so.
pub fn choose_for_clone(options: &mut Options, source: &mut Db) -> Result<Option<Problem>> {
    if options.create.publications.is_empty() {
        options.create.selection.keyless.get_or_insert(Keyless::Full);
    }
    if options.follow_schema != FollowSchema::AsStored {
        return Ok(None);
    }
    let mut findings = Findings::default();
    check(options, None, &mut CheckedDb::of(source)?, &mut findings)?;
    let Some(cause) = findings.errors.into_iter().next() else {
        options.follow_schema = FollowSchema::On;
        return Ok(None);
    };
    let problem = *cause.context("schema changes will be detected, but not replicated").problem;
    Ok(Some(
        problem.hint("To follow them once that is done, start pgbraid clone again with --follow-schema."),
    ))
}

pub fn check(
    options: &Options,
    existing: Option<&Subscription>,
    source: &mut CheckedDb<'_>,
    findings: &mut Findings,
) -> Result<()> {
    let create = &options.create;
    let (publications, selection, append) = match existing {
        None => (&create.publications[..], create.selection.clone(), create.append),
        Some(it) => {
            let publications = if it.own_publication { &[][..] } else { &it.publications };
            (
                publications,
                Selection::stored(
                    &it.tables,
                    &it.excluded_tables,
                    create.selection.keyless.map(Keyless::word),
                ),
                it.append,
            )
        }
    };
    let choices = [
        ("--table", !selection.tables.is_empty()),
        ("--exclude-table", !selection.excluded.is_empty()),
        ("--keyless exclude", selection.keyless == Some(Keyless::Exclude)),
        ("--append", append),
        ("a group", existing.is_some_and(|it| it.peer.is_some())),
    ];
    for (choice, _) in choices.into_iter().filter(|(_, is_chosen)| *is_chosen) {
        let problem = Problem::new(format!("--follow-schema cannot be used with {choice}")).detail(
            "A schema change can involve any table, and can replace its rows. So the target must have \
                 all tables, and they must hold only the source's rows.",
        );
        findings.refuse(problem.hint(
            "Leave one of the two out. If the subscription already exists, leave out --follow-schema.",
        ));
    }
    if publications.is_empty() {
        let selection = Selection { keyless: Some(Keyless::Full), ..Selection::default() };
        let keyless = own_publication::additions(source.db, "", &selection)?.keyless;
        findings.refuse((!keyless.is_empty() && existing.is_some()).then(|| {
            Problem::new(format!(
                "these tables have virtual columns and no key, so they cannot be published: {}",
                list(&keyless)
            ))
            .hint("Give each a primary key.")
        }));
    } else if publication::find_missing(source.db, publications)?.is_none()
        && publication::of_all_tables(source.db, publications)?.is_none()
    {
        findings.refuse(publication::partial_problem());
    }
    check_triggers(source, findings)
}

fn check_triggers(source: &mut CheckedDb<'_>, findings: &mut Findings) -> Result<()> {
    let role = &source.account.role;
    match capture::presence(source.db)? {
        Presence::Usable => findings.warn(capture::check_triggers(source.db)?),
        Presence::Denied => {
            let problem = Problem::new(format!(
                "role {} may not use the event triggers that are installed on the source",
                ident(role)
            ));
            findings.refuse(with_fix(problem, Side::Source, capture::grants(role)));
        }
        Presence::Absent => {
            let sql = "SELECT NOT pg_is_in_recovery() AND (current_setting('is_superuser')::bool
                         OR EXISTS (SELECT FROM pg_roles WHERE rolname = ANY ($1::name[]) AND pg_has_role(oid, 'MEMBER')))";
            if !source.db.value::<bool>(sql, &[&super::managed::admin_roles()])? {
                let problem = Problem::new(format!("--follow-schema needs event triggers on the source, and role {} cannot install them there", ident(role)))
                    .detail("The triggers stay until a drop or a cutover removes them. While they exist, pgbraid needs no superuser.");
                findings.refuse(capture::needs_administrator(problem, "source", role));
            }
        }
    }
    let sql = "SELECT quote_ident(rolname) FROM pg_roles WHERE rolcanlogin AND NOT rolsuper AND rolname <> current_user
                 AND (pg_has_role(oid, 'pg_read_all_data', 'MEMBER') OR EXISTS (
                   SELECT FROM pg_class c WHERE (relnamespace, relname) = (to_regnamespace('pgbraid'), 'ddl_key')
                     AND has_any_column_privilege(pg_roles.oid, c.oid, 'SELECT') AND NOT rolreplication)) ORDER BY 1";
    let readers: Vec<String> = source.db.column(sql, &[])?;
    findings.warn((!readers.is_empty()).then(|| {
        Problem::new(format!(
            "these roles can read the key that signs schema changes, through a grant or pg_read_all_data: {}",
            list(&readers)
        ))
        .detail(
            "With the key, a role can have the target run a statement as any role that pgbraid may act as.",
        )
        .hint("If you do not trust these roles that much, remove that access, and grant them SELECT only on the tables that they need.")
    }));
    Ok(())
}

/// A command runs as the role that ran it on the source, and sequences are read and set by pgbraid's.
pub fn check_roles(both: &mut Connections<'_>, findings: &mut Findings) -> Result<()> {
    let sql = "SELECT DISTINCT pg_get_userbyid(relowner) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
               WHERE c.oid >= 16384 AND relpersistence <> 't' AND nspname <> 'pgbraid' AND relkind IN ('r', 'p')";
    let owners: Vec<String> = both.source.column(sql, &[])?;
    let sides = [
        (Side::Source, &mut *both.source, "tables and sequences that they create later cannot be read"),
        (Side::Target, &mut *both.target, "their schema changes will block"),
    ];
    for (side, db, outcome) in sides {
        let sql = "SELECT quote_ident(rolname) FROM pg_roles WHERE rolname = ANY ($1::name[]) AND NOT pg_has_role(oid, 'USAGE')
                     AND NOT rolsuper AND ($2 OR NOT pg_has_role('pg_read_all_data', 'USAGE')) ORDER BY 1";
        let foreign: Vec<String> = db.column(sql, &[&array(&owners), &(side == Side::Target).to_string()])?;
        let role = ident(&db.role()?);
        let problem =
            Problem::new(format!("role {role} cannot act as {} on the {side}, so {outcome}", list(&foreign)));
        let grants = foreign.iter().map(|owner| format!("GRANT {owner} TO {role};"));
        findings.warn((!foreign.is_empty()).then(|| with_fix(problem, side, grants)));
    }
    findings.warn(closed_sequences(both.source, Side::Source, "SELECT")?);
    for privilege in ["SELECT", "UPDATE"] {
        findings.warn(closed_sequences(both.target, Side::Target, privilege)?);
    }
    Ok(())
}

fn closed_sequences(db: &mut Db, side: Side, privilege: &str) -> Result<Option<Problem>> {
    let sql = "SELECT DISTINCT quote_ident(nspname) FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = relnamespace
               WHERE relpersistence <> 't' AND nspname <> 'pgbraid' AND NOT has_table_privilege(seqrelid, $1) ORDER BY 1";
    let (schemas, role): (Vec<String>, _) = (db.column(sql, &[privilege])?, ident(&db.role()?));
    let problem = Problem::new(format!(
        "role {role} lacks {privilege} on some of the {side}'s sequences, so their values are not followed"
    ));
    let grant = |schema| format!("GRANT {privilege} ON ALL SEQUENCES IN SCHEMA {schema} TO {role};");
    Ok((!schemas.is_empty()).then(|| with_fix(problem, side, schemas.iter().map(grant))))
}
