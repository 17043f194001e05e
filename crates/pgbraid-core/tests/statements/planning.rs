//! Which statements a step becomes.

use pgbraid_core::Lsn;
use pgbraid_core::apply::Verb;
use pgbraid_core::apply::{Step, Write};
use pgbraid_core::relation::{OnConflict, OnMissing};
use pgbraid_core::statement::Method;

use crate::support::*;

fn plan(statements: Vec<Sent>) -> Vec<String> {
    statements.into_iter().map(|sent| sent.summary).collect()
}

#[test]
fn inserts_use_scalars_then_arrays_then_copy() {
    let inserts = |example: Example, count| plan(set(&example.table(), Verb::Insert, rows(count, insert)));
    assert!(inserts(Example::new(), 0).is_empty());
    assert_eq!(inserts(Example::new(), 1), ["Insert one sets [0, 1, 2]"]);
    assert_eq!(inserts(Example::new(), 199), ["Insert many sets [0, 1, 2]"]);
    assert_eq!(inserts(Example::new(), 200), ["Copy 200"]);
    // COPY cannot run as another role.
    assert_eq!(inserts(Example::new().with_owners_code("write"), 200), ["Insert many sets [0, 1, 2]"]);
}

#[test]
fn updates_are_grouped_by_the_columns_that_they_set() {
    let rows = vec![
        update(["1", "a", UNCHANGED]),
        update(["2", "a", "b"]),
        update_from(["3", NULL, NULL], ["9", "a", "b"]),
        update(["4", "a", UNCHANGED]),
        update(["5", NULL, "b"]),
        update(["6", UNCHANGED, UNCHANGED]),
    ];
    assert_eq!(
        plan(set(&Example::new().table(), Verb::Update, rows)),
        [
            "Update many sets [1]",
            "Update many sets [1, 2]",
            "Update one sets [0, 1, 2]",
            "Update one sets [0]"
        ]
    );
}

#[test]
fn a_large_step_is_split_unless_its_rows_depend_on_each_other() {
    let large = "x".repeat(100 * 1024);
    let count = |example: Example, verb| {
        set(&example.table(), verb, ["1", "2", "3", "4"].map(|id| update([id, "a", &large])).into()).len()
    };
    assert_eq!(count(Example::new(), Verb::Update), 2);
    assert_eq!(count(Example::new(), Verb::Rewrite), 1);
    assert_eq!(count(Example::new().full(&[]), Verb::Update), 1);
}

#[test]
fn an_index_is_not_searched_for_null() {
    let table = Example::new().full(&[index(&["name"])]).table();
    let deletes =
        |name| plan(set(&table, Verb::Delete, vec![delete(["1", "a", NULL]), delete(["2", name, NULL])]));
    assert_eq!(deletes("b"), ["Delete many probes"]);
    assert_eq!(deletes(NULL), ["Delete many"]);
}

#[test]
fn conflict_policies_act_only_in_a_replay_and_on_a_unique_key() {
    let inserts = |example: Example, resolves| {
        let table = example.with(|it| it.policy.on_conflict = OnConflict::TargetWins).table();
        plan(in_order(&table, insert(["1", "a", "b"]), resolves))
    };
    assert_eq!(inserts(Example::new(), true), ["Insert one sets [0, 1, 2] target-wins"]);
    assert_eq!(inserts(Example::new(), false), ["Insert one sets [0, 1, 2]"]);
    assert_eq!(inserts(Example::new().full(&[]), true), ["Insert one sets [0, 1, 2] probes"]);
}

#[test]
fn a_missing_row_is_inserted_only_if_all_its_values_are_known() {
    let updates = |example: Example| {
        let table = example.with(|it| it.policy.on_missing = Some(OnMissing::Insert)).table();
        plan(in_order(&table, update_from(["1", "a", "b"], ["1", "c", UNCHANGED]), true))
    };
    assert_eq!(updates(Example::new()), ["Update one sets [1]"]);
    assert_eq!(
        updates(Example::new().full(&[unique_index(&["id"])])),
        ["Update one sets [0, 1, 2] missing-inserted"]
    );
}

#[test]
fn new_values_are_checked_before_they_are_written() {
    let table = Example::new().narrower_name().table();
    assert_eq!(plan(set(&table, Verb::Update, rows(2, update))), ["Check 1", "Update many sets [1, 2]"]);
    assert_eq!(plan(set(&table, Verb::Delete, rows(2, delete))), ["Delete many"]);
}

#[test]
fn a_group_applies_the_writes_that_win_and_records_the_others() {
    let table = Example::new().in_group().table();
    let usual = |answers| merge(&table, rows(3, update), Method::Usual, answers);
    assert_eq!(plan(usual(&[&[]])), ["Clock", "Stamps", "Update many sets [1, 2]"]);
    // Key 1 has a later write, key 2 has no row, and key 3 has an earlier row.
    let statements = usual(&[&[1], &[-1, 0, 1]]);
    let keys: Vec<_> = statements[4..].iter().map(|sent| sent.values[0].clone().unwrap()).collect();
    assert_eq!(keys, [b"3", b"2"]);
    assert_eq!(
        plan(statements),
        ["Clock", "Stamps", "Stamps", "Stamps", "Update one sets [1, 2]", "Insert one sets [0, 1, 2]"]
    );
}

#[test]
fn an_optimistic_merge_asks_nothing_unless_a_write_has_no_row_to_lock() {
    let (table, method) = (Example::new().in_group().table(), Method::Optimistic { stamps: false });
    assert_eq!(
        plan(merge(&table, rows(3, update), method, &[])),
        ["Clock", "Update many sets [1, 2]", "Stamps"]
    );
    let gone_again = Write { row: rows(1, delete).remove(0), replaces: false, time: 5, commit: Lsn(1) };
    let step = Step::Merge { table, writes: vec![gone_again], rewrite: false };
    assert_eq!(plan(sent(&step, method, &[&[]])), ["Clock", "Stamps", "Absent one"]);
}
