//! Snapshots of the generated SQL.

use std::sync::Arc;

use insta::assert_snapshot;
use pgbraid_core::apply::{Effect, Truncate, Verb};
use pgbraid_core::relation::types::TEXT;
use pgbraid_core::relation::{OnConflict, OnMissing, Table, Trigger};
use pgbraid_core::statement::{AFTER_OWNER, Method, guard, lock, pages_read, read_ahead, staging};

use crate::support::*;

fn script(statements: impl IntoIterator<Item = Vec<Sent>>) -> String {
    statements.into_iter().flatten().map(|sent| format!("-- {}\n{}\n\n", sent.summary, sent.sql)).collect()
}

fn every_verb(table: &Arc<Table>, count: usize) -> String {
    script([
        set(table, Verb::Absent, rows(count, delete)),
        set(table, Verb::Delete, rows(count, delete)),
        set(table, Verb::Update, rows(count, update)),
        set(table, Verb::Rewrite, rows(count, update)),
        set(table, Verb::Insert, rows(count, insert)),
    ])
}

#[test]
fn one_row_by_unique_key() {
    assert_snapshot!(every_verb(&Example::new().table(), 1));
}

#[test]
fn many_rows_by_unique_key() {
    assert_snapshot!(every_verb(&Example::new().table(), 2));
}

#[test]
fn many_rows_in_text_format_in_partitions() {
    let table = Example::new().wider_key().with(|it| it.target.kind = "p".into()).table();
    assert_snapshot!(script([set(&table, Verb::Delete, rows(2, delete))]));
}

#[test]
fn full_row_lookup() {
    let (plain, indexed) =
        (Example::new().full(&[]).table(), Example::new().full(&[index(&["name"])]).table());
    assert_snapshot!(script([
        set(&plain, Verb::Update, rows(1, update)),
        set(&plain, Verb::Update, rows(2, update)),
        set(&indexed, Verb::Delete, rows(1, delete)),
        set(&indexed, Verb::Delete, rows(2, delete)),
    ]));
}

#[test]
fn unchanged_toast() {
    let table = Example::new().with(|it| it.target.columns.push(column("own", TEXT, "text"))).table();
    let rows = vec![update(["1", "a", UNCHANGED]), update(["2", "a", "b"])];
    assert_snapshot!(script([set(&table, Verb::Update, rows[..1].into()), set(&table, Verb::Rewrite, rows)]));
}

#[test]
fn identity_column_changes() {
    let table = Example::new().with(|it| it.target.columns[0].always_identity = true).table();
    assert_snapshot!(script([in_order(&table, update_from(["1", NULL, NULL], ["2", "a", "b"]), false)]));
}

#[test]
fn table_with_triggers() {
    let table = Example::new().with(|it| it.target.triggers.push(Trigger::default())).table();
    assert_snapshot!(script([insert, update].map(|row| in_order(&table, row(["1", "a", "b"]), false))));
}

#[test]
fn conflict_policies() {
    let on_conflict = |choice| Example::new().with(|it| it.policy.on_conflict = choice).table();
    let on_missing = |choice| Example::new().with(|it| it.policy.on_missing = Some(choice)).table();
    let row = ["1", "a", "b"];
    assert_snapshot!(script([
        in_order(&on_conflict(OnConflict::SourceWins), insert(row), true),
        in_order(&on_conflict(OnConflict::TargetWins), insert(row), true),
        in_order(&on_missing(OnMissing::Skip), update(row), true),
        in_order(&on_missing(OnMissing::Insert), update(row), true),
        in_order(&on_missing(OnMissing::Stop), delete(row), true),
    ]));
}

#[test]
fn copy_and_value_checks() {
    let tables = [Example::new().table(), Example::new().narrower_name().table()];
    assert_snapshot!(script(tables.map(|table| set(&table, Verb::Insert, rows(200, insert)))));
}

#[test]
fn truncate() {
    let named = |example: Example, name: &str, oid: u32, owner: u32| {
        let mut table = example.bind().unwrap();
        (table.name.table, table.oid, table.family, table.owner) = (name.into(), oid, vec![oid], owner);
        Arc::new(table)
    };
    let tables = vec![
        named(Example::new().with(|it| it.target.referenced_by = vec![502]), "referenced_inside", 501, 10),
        named(Example::new().with(|it| it.target.exposure.is_trusted = false), "guarded", 502, 10),
        named(Example::new().with(|it| it.target.referenced_by = vec![999]), "referenced_outside", 503, 10),
        named(Example::new().with_owners_code("write"), "with_code", 504, 77),
    ];
    let step = step_of(Effect::Truncate(Arc::new(Truncate { tables, restart_identity: true })));
    assert_snapshot!(script([sent(&step, Method::Usual, &[])]));
}

#[test]
fn guard_names_partitions_only_under_an_untrusted_owner() {
    let statements = [true, false].map(|is_trusted| {
        let mut example = Example::new();
        example.target.kind = "p".into();
        (example.target.exposure.family, example.target.exposure.is_trusted) = (vec![500, 501], is_trusted);
        format!("{}\n{}", lock(&example.table()), guard(&example.table()))
    });
    assert_snapshot!(statements.join("\n\n"));
}

#[test]
fn staging_and_merge() {
    let table = Example::new().narrower_name().with_owners_code("write").table();
    let statements = [
        staging::create_staging(&table),
        staging::check_staged(&table),
        staging::insert_staged(&table),
        staging::count_differences(&table, "id > 0"),
        staging::merge_staged(&table, false),
        staging::merge_staged(&table, true),
    ];
    assert_snapshot!(statements.join("\n\n"));
}

/// Both writes lose in the first merge, so all its queries are sent.
fn stamp_queries(example: Example) -> String {
    let (table, writes) =
        (example.in_group().table(), vec![update(["1", "a", "b"]), delete(["2", NULL, NULL])]);
    let confirmation =
        |stamps| merge(&table, writes.clone(), Method::Optimistic { stamps }, &[]).split_off(3);
    script([
        merge(&table, writes.clone(), Method::Usual, &[&[1], &[-1, -1]]),
        confirmation(false),
        confirmation(true),
    ])
}

#[test]
fn stamps() {
    assert_snapshot!(stamp_queries(Example::new()));
}

#[test]
fn stamps_as_the_owner() {
    assert_snapshot!(stamp_queries(Example::new().with_owners_code("write")));
}

#[test]
fn as_the_owner() {
    let table = Example::new().with_owners_code("write").table();
    let statements = script([
        set(&table, Verb::Update, rows(2, update)),
        in_order(&table, delete(["1", NULL, NULL]), true),
    ]);
    let call = table.access.role().unwrap().call("$1", "$2", true);
    assert_snapshot!(format!("{statements}{call}\n{AFTER_OWNER}"));
}

#[test]
fn reading_ahead() {
    let table = Example::new().table();
    insta::assert_snapshot!([pages_read(&table), read_ahead(&table)].join("\n\n"));
}
