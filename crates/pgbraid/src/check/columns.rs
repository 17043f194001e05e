//! Finds columns that have another type on the target, and NOT NULL columns there that no insert could fill.

use pgbraid_core::Problem;
use pgbraid_core::relation::Strategy;
use pgbraid_core::schema::retype;
use pgbraid_core::text::ident;

use super::findings::{grouped, merged};
use super::mismatches::{Matched, Pair, REPORTED};
use super::types::{self, ColumnType, TypeMismatch};
use super::{Case, Findings};
use crate::catalog::privileges::TablePrivileges;

pub fn check(case: &Case<'_>, matched: &Matched<'_>, findings: &mut Findings) {
    let mismatches = matched.with_privileges().flat_map(|(pair, access)| mismatches(pair, access));
    for (mismatch, problems) in grouped(mismatches) {
        findings.add(mismatch == TypeMismatch::Unreadable, merged(problems));
    }
    let mut unfilled = Vec::new();
    for (Pair { published, table }, access) in matched.with_privileges() {
        let gains_rows = published.sends_inserts || case.copies(published.relation.oid);
        // A trigger may fill the column.
        let is_certain = gains_rows && table.strategy != Strategy::HasTriggers;
        let is_required = |name: &&String| access.column(name).is_some_and(|column| column.is_required);
        for column in table.own_columns.iter().filter(is_required) {
            let (name, column) = (&table.name, ident(column));
            let problem = Problem::new(format!(
                "column {column} of {name} is NOT NULL on the target, and has no default"
            ))
            .detail("The source does not send it, so an insert would fail.")
            .hint("Give it a default, or run this on the target:")
            .run(format!("ALTER TABLE {name} ALTER COLUMN {column} DROP NOT NULL;"));
            unfilled.push((is_certain, problem));
        }
    }
    for (is_certain, problems) in grouped(unfilled) {
        findings.add(is_certain, merged(problems));
    }
}

fn mismatches(pair: &Pair<'_>, access: &TablePrivileges) -> Vec<(TypeMismatch, Problem)> {
    let Pair { published, table } = pair;
    let columns = published.relation.columns.iter().zip(&published.types).zip(&table.columns);
    let compared = columns.filter(|(_, ours)| !ours.generated && ours.base_oid != REPORTED);
    let each = compared.filter_map(|((theirs, wanted), ours)| {
        // User-defined types have different OIDs on each server, so compare names.
        let declared = &access.column(&ours.name).filter(|column| column.declared != *wanted)?.declared;
        let oid = published.base_type(theirs.type_oid);
        let source = ColumnType { oid, typmod: (oid == theirs.type_oid).then_some(theirs.typmod), name: wanted };
        let target = ColumnType { oid: ours.base_oid, typmod: Some(ours.typmod), name: &ours.stored_type };
        let mismatch = types::compare(source, target);
        let (verdict, detail, hint) = match mismatch {
            TypeMismatch::Unreadable => {
                ("cannot take the source's values", "Any value but NULL would be refused.", "Run")
            }
            TypeMismatch::Narrower => ("is narrower", "A value that does not fit blocks replication.", "Run"),
            TypeMismatch::Other => (
                "has another type",
                "Values are sent as text. A value that the target's type does not accept blocks replication.",
                "If the difference is not intended, run",
            ),
        };
        let (name, column) = (&table.name, ident(&ours.name));
        let problem = Problem::new(format!(
            "column {column} of {name} {verdict} on the target: it is {declared} there, and {wanted} on the source"
        ))
        .detail(detail)
        .hint(format!("{hint} this on the target:"))
        .run(format!("ALTER TABLE {name} {};", retype(&ours.name, declared, wanted)));
        Some((mismatch, problem))
    });
    each.collect()
}
