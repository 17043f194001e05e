//! Says what is still on the two servers after `pgbraid drop`.

use pgbraid_core::text::{ident, list};

use crate::pg::{Db, Result};
use crate::schema::steps;
use crate::state::Subscription;

/// Call it while the state exists.
pub fn of_subscription(target: &mut Db, subscription: &Subscription) -> Result<Vec<String>> {
    let mut lines = vec!["The tables on the target keep their rows.".to_owned()];
    let sql = "SELECT EXISTS (SELECT FROM pg_sequences WHERE schemaname <> 'pgbraid')";
    if !subscription.follows_schema && target.value(sql, &[])? {
        lines.push(
            "The target's sequences were not updated. Set them with setval before anything inserts rows on the target."
                .into(),
        );
    }
    let left_out = steps::left_out(target, &subscription.name)?;
    if !left_out.is_empty() {
        lines.push(format!("The target still lacks {}.", list(left_out.iter().map(|step| &step.object))));
    }
    Ok(lines)
}

/// `source` is `None` if it could not be reached, and so was not cleared.
pub fn on_servers(
    source: Option<&mut Db>,
    target: &mut Db,
    subscription: &Subscription,
) -> Result<Vec<String>> {
    let (mut lines, Subscription { slot, publications, .. }) = (Vec::new(), subscription);
    let publications = list(publications.iter().map(|name| ident(name)));
    match (&source, subscription.own_publication) {
        (Some(_), true) => {}
        (Some(_), false) => lines.push(format!("Your publications stay on the source: {publications}.")),
        (None, _) => {
            let triggers = if subscription.follows_schema { ", and pgbraid's event triggers" } else { "" };
            lines.push(format!("The source was not reached. It still has slot \"{slot}\", publication {publications}{triggers}."));
        }
    }
    for db in source.into_iter().chain([target]) {
        if db.value("SELECT to_regnamespace('pgbraid') IS NOT NULL", &[])? {
            lines.push(format!("The schema pgbraid stays on the {}, {}.", db.side(), why_schema_stays(db)?));
        }
    }
    Ok(lines)
}

fn why_schema_stays(db: &mut Db) -> Result<String> {
    // The table may be missing, or belong to another role.
    let others: Vec<String> =
        db.column("SELECT name FROM pgbraid.subscription ORDER BY 1", &[]).unwrap_or_default();
    if !others.is_empty() {
        return Ok(format!("for the subscription(s) {}", list(others.iter().map(|name| ident(name)))));
    }
    let sql = "SELECT pg_describe_object(classid, objid, 0) FROM pg_depend
               WHERE (refclassid, refobjid) = ('pg_namespace'::regclass, 'pgbraid'::regnamespace) ORDER BY objid DESC";
    Ok(match &db.column::<String>(sql, &[])?[..] {
        [] => "because this role may not drop it".into(),
        objects => format!("because something else uses it or one of these objects in it: {}", list(objects)),
    })
}
