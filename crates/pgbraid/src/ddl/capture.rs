//! Installs the event triggers on the source, checks them, and removes them. All its subscriptions share them.

use pgbraid_core::Problem;
use pgbraid_core::ddl::Key;
use pgbraid_core::text::{array, ident, literal, shell_word};

use crate::catalog::publication;
use crate::pg::{Db, Kind, Lock, Result, sqlstate};
use crate::state::Subscription;

const GENERATE: &str = "generate follow-schema";

/// The most rows that a command sends, as text and as pages. Reading them keeps the command's lock for longer.
const ROW_BYTES: usize = 8 << 20;
/// The commands that can give a table rows which the stream lacks.
const ROW_TAGS: &str = "'ALTER TABLE', 'ALTER TYPE', 'CREATE TABLE AS', 'SELECT INTO'";

/// Each trigger's name, event and function. Triggers fire in the order of their names, so that a command is sent before
/// any that an application's trigger runs for it, and its notes are taken after those.
const TRIGGERS: [(&str, &str, &str); 6] = [
    ("!pgbraid_1_rows", "ddl_command_end WHEN TAG IN ({row_tags})", "ddl_note_rows"),
    ("!pgbraid_2_caller", "ddl_command_end", "ddl_note_caller"),
    ("!pgbraid_3_send", "ddl_command_end", "ddl_send"),
    ("~pgbraid_drop", "sql_drop", "ddl_send"),
    (
        "~pgbraid_extension",
        "ddl_command_start WHEN TAG IN ('CREATE EXTENSION', 'ALTER EXTENSION')",
        "ddl_send",
    ),
    ("~pgbraid_rewrite", "table_rewrite", "ddl_send"),
];

fn creation((name, event, function): (&str, &str, &str)) -> String {
    let event = event.replace("{row_tags}", ROW_TAGS);
    format!("CREATE EVENT TRIGGER {} ON {event} EXECUTE FUNCTION pgbraid.{function}();", ident(name))
}

/// `session_replication_role = replica` would silence a trigger that is only enabled.
fn enabling(name: &str) -> String {
    format!("ALTER EVENT TRIGGER {} ENABLE ALWAYS;", ident(name))
}

/// The statements that let a role use what is installed.
pub fn grants(role: &str) -> [String; 3] {
    [
        "USAGE, CREATE ON SCHEMA pgbraid",
        "EXECUTE ON FUNCTION pgbraid.ddl_subscribe, pgbraid.ddl_unsubscribe, pgbraid.ddl_restore_updates",
        // The triggers take this grant back from a role that lacks the one above.
        "SELECT ON pgbraid.ddl_key",
    ]
    .map(|privileges| format!("GRANT {privileges} TO {};", ident(role)))
}

/// The statements that install everything for pgbraid's role. They have to run in one transaction.
pub fn script(role: &str) -> String {
    let parts = [
        include_str!("capture/caller.sql"),
        include_str!("capture/identity.sql"),
        include_str!("capture/describe.sql"),
        include_str!("capture/send.sql"),
        include_str!("capture/subscribers.sql"),
    ];
    let functions = include_str!("capture/install.sql")
        .replace("{parts}", parts.join("\n").trim_end())
        .replace("{row_bytes}", &ROW_BYTES.to_string())
        .replace("{row_tags}", ROW_TAGS)
        .replace("{label}", &literal(&publication::own_comment("")));
    let triggers = TRIGGERS.into_iter().flat_map(|trigger| [creation(trigger), enabling(trigger.0)]);
    [functions].into_iter().chain(grants(role)).chain(triggers).map(|text| text + "\n").collect()
}

/// How much of the capture this role finds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Absent,
    /// It is installed for another role.
    Denied,
    Usable,
}

pub fn presence(db: &mut Db) -> Result<Presence> {
    let sql = "SELECT has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') AND has_function_privilege(p.oid, 'EXECUTE')
               FROM pg_namespace n JOIN pg_class c ON (relnamespace, relname) = (n.oid, 'ddl_key')
               JOIN pg_proc p ON (pronamespace, proname, proowner) = (n.oid, 'ddl_subscribe', relowner)
               WHERE nspname = 'pgbraid' AND relkind = 'm' AND relowner = nspowner
                 -- Another role could have made objects of these names, to have its code run.
                 AND (SELECT rolsuper OR pg_has_role(oid, current_user, 'MEMBER') OR EXISTS (
                        SELECT FROM pg_event_trigger WHERE evtowner = relowner) FROM pg_roles WHERE oid = relowner)";
    Ok(match db.column::<bool>(sql, &[])?[..] {
        [true] => Presence::Usable,
        [false] => Presence::Denied,
        _ => Presence::Absent,
    })
}

/// The way to have the triggers installed, if this role cannot do it.
pub fn needs_administrator(problem: Problem, side: &str, role: &str) -> Problem {
    problem
        .hint(format!(
            "Have a superuser, or the provider's admin role, run the SQL that this command prints in the {side}'s database:"
        ))
        .command(format!("{GENERATE} --role {}", shell_word(role)))
}

/// Whether the problem has the hint of [`needs_administrator`].
pub fn asks_for_administrator(problem: &Problem) -> bool {
    problem.hint.iter().any(|line| line.contains(GENERATE))
}

/// Installs the triggers unless they are there. Then records that the subscription with this slot uses them, and makes
/// its own publication hold all tables.
pub fn subscribe(db: &mut Db, subscription: &Subscription) -> Result<()> {
    if is_standby(db)? {
        return Ok(());
    }
    let role = db.role()?;
    db.transaction(|db| {
        Lock::StateSchema.take_for_transaction(db)?;
        if presence(db)? == Presence::Absent {
            db.execute(&script(&role)).map_err(|error| {
                match error.context("cannot install the event triggers") {
                    error if !error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => error,
                    error => Kind::Refused.because(needs_administrator(
                        Problem { hint: Vec::new(), ..*error.problem },
                        db.side(),
                        &role,
                    )),
                }
            })?;
            tracing::info!("installed the event triggers that capture schema changes");
        }
        call(db, "ddl_subscribe($1::text, $2::text, $3::text)", subscription)
    })
}

/// Whether the triggers go with the last subscription.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Triggers {
    Remove,
    /// Keep them if this role could not install them again.
    KeepForRetry,
}

/// Undoes [`subscribe`], and drops the subscription's own publication.
pub fn unsubscribe(db: &mut Db, subscription: &Subscription, triggers: Triggers) -> Result<()> {
    if presence(db)? != Presence::Usable || is_standby(db)? {
        return Ok(());
    }
    let uninstalls = match triggers {
        Triggers::Remove => "true",
        Triggers::KeepForRetry => {
            "(SELECT pg_has_role(nspowner, 'USAGE') FROM pg_namespace WHERE nspname = 'pgbraid')"
        }
    };
    call(db, &format!("ddl_unsubscribe($1::text, $2::text, $3::text, {uninstalls})"), subscription)
}

fn call(db: &mut Db, function: &str, subscription: &Subscription) -> Result<()> {
    let publication = if subscription.own_publication { &subscription.name } else { "" };
    let label = publication::own_comment(&subscription.token);
    db.query(&format!("SELECT pgbraid.{function}"), &[&subscription.slot, publication, &label]).map(drop)
}

fn is_standby(db: &mut Db) -> Result<bool> {
    db.value("SELECT pg_is_in_recovery()", &[])
}

/// Gives REPLICA IDENTITY FULL to the tables that have lost their key while the triggers did not fire.
pub fn restore_updates(db: &mut Db) -> Result<()> {
    db.execute("SELECT pgbraid.ddl_restore_updates() WHERE NOT pg_is_in_recovery()").map(drop)
}

pub fn key(db: &mut Db) -> Result<Option<Key>> {
    if presence(db)? != Presence::Usable {
        return Ok(None);
    }
    let bytes = |column| {
        format!("ARRAY(SELECT get_byte({column}, at) FROM generate_series(0, length({column}) - 1) at)")
    };
    match db.row(
        &format!(
            "SELECT {} AS inner, {} AS outer FROM pgbraid.ddl_key",
            bytes("inner_key"),
            bytes("outer_key")
        ),
        &[],
    ) {
        // A dump of the schema alone has left it with no row.
        Err(error) if error.has_code(sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE) => Ok(None),
        outcome => outcome,
    }
}

/// A value that changes whenever a command is captured, even if that never commits.
pub fn position(db: &mut Db) -> Result<i64> {
    db.value("SELECT last_value FROM pgbraid.ddl_position", &[])
}

/// The problem, if a trigger was dropped or disabled.
pub fn check_triggers(db: &mut Db) -> Result<Option<Problem>> {
    let sql = "SELECT (SELECT evtenabled = 'A' FROM pg_event_trigger WHERE evtname = name) FROM unnest($1::name[]) name";
    let states: Vec<Option<bool>> = db.column(sql, &[&array(TRIGGERS.map(|(name, ..)| name))])?;
    let broken = TRIGGERS.into_iter().zip(states).filter(|(_, state)| *state != Some(true));
    let fixes: Vec<String> = broken
        .flat_map(|(it, state)| state.is_none().then(|| creation(it)).into_iter().chain([enabling(it.0)]))
        .collect();
    let problem =
        Problem::new("schema changes are not captured, because an event trigger was dropped or disabled")
            .detail("To find the schema changes that were missed, compare the output of pg_dump --schema-only on both sides.")
            .hint("Have a superuser run this on the source:");
    Ok((!fixes.is_empty()).then(|| fixes.into_iter().fold(problem, Problem::run)))
}
