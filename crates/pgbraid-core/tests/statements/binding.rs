//! What `bind` decides for a table, and each mismatch that it refuses.

use pgbraid_core::protocol::Format;
use pgbraid_core::relation::types::{FLOAT8, INT4, NAME, NUMERIC, TEXT};
use pgbraid_core::relation::{
    Access, Coverage, Index, Locator, OnConflict, OnMissing, Restriction, SchemaMismatch, Strategy, Trigger,
    needs_details,
};
use pgbraid_core::text::TableName;

use crate::support::*;

/// Gives `id` this type on both servers.
fn keyed_by(oid: u32, typmod: i32) -> Example {
    Example::new().with(|it| {
        (it.relation.columns[0].type_oid, it.relation.columns[0].typmod) = (oid, typmod);
        it.target.columns[0] = column("id", oid, "key_type");
        it.target.columns[0].typmod = typmod;
    })
}

#[test]
fn columns_are_matched_by_name() {
    let mut example = Example::new();
    example.target.columns.reverse();
    example.target.columns.insert(1, column("own", TEXT, "text"));
    let table = example.table();
    assert_eq!(table.columns.iter().map(|column| &*column.name).collect::<Vec<_>>(), ["id", "name", "note"]);
    assert_eq!(table.key, [0]);
    assert_eq!(table.own_columns, ["own"]);
}

#[test]
fn rows_are_collapsed_only_if_equal_keys_have_equal_bytes() {
    let strategy = |example: Example| example.table().strategy;
    assert_eq!(strategy(Example::new()), Strategy::SetBased);
    assert_eq!(strategy(Example::new().wider_key()), Strategy::SetBased);
    assert_eq!(strategy(keyed_by(NUMERIC, (8 << 16) + 6)), Strategy::SetBased);
    // 1.0 equals 1.00, and 0 equals -0.
    assert_eq!(strategy(keyed_by(NUMERIC, -1)), Strategy::Ordered);
    assert_eq!(strategy(keyed_by(FLOAT8, -1)), Strategy::Ordered);
    assert_eq!(
        strategy(Example::new().with(|it| it.target.indexes[0].keys[0].plain = false)),
        Strategy::Ordered
    );
}

#[test]
fn a_trigger_forces_row_by_row_apply_and_a_deferrable_one_a_commit_for_each_transaction() {
    for deferrable in [false, true] {
        let table = Example::new().with(|it| it.target.triggers.push(Trigger { deferrable })).table();
        assert_eq!((table.strategy, table.commits_alone), (Strategy::HasTriggers, deferrable));
    }
}

#[test]
fn a_source_key_needs_a_unique_index_on_exactly_its_columns() {
    let locator =
        |index: Index| Example::new().with(|it| it.target.indexes = vec![index]).table().locator.clone();
    let id = index(&["id"]).keys;
    assert_eq!(locator(unique_index(&["id"])), Locator::Unique(id.clone()));
    assert_eq!(locator(unique_index(&["id", "name"])), Locator::FullRow { probe: vec![(0, id[0].clone())] });
    assert_eq!(locator(index(&["id"])), Locator::FullRow { probe: vec![(0, id[0].clone())] });
    assert_eq!(locator(unique_index(&["name"])), Locator::FullRow { probe: Vec::new() });
}

#[test]
fn under_full_identity_the_key_is_a_unique_index_that_cannot_hold_null() {
    assert_eq!(Example::new().full(&[unique_index(&["name"]), unique_index(&["id"])]).table().key, [0]);
    assert_eq!(Example::new().full(&[unique_index(&["name"])]).table().key, [0, 1, 2]);
    let mut example =
        Example::new().full(&[unique_index(&["id"]), Index { primary: true, ..unique_index(&["name"]) }]);
    example.target.columns[1].not_null = true;
    assert_eq!(example.table().key, [1], "the primary key is preferred");
}

#[test]
fn a_table_without_any_key_is_never_searched() {
    let table = Example::new()
        .with(|it| (it.relation.columns[0].key, it.target.indexes) = (false, Vec::new()))
        .table();
    assert_eq!(table.locator, Locator::Nothing);
}

#[test]
fn only_a_second_unique_index_hides_dependencies() {
    let hides = |index| Example::new().with(|it| it.target.indexes.push(index)).table().hidden_dependencies;
    assert!(hides(unique_index(&["name"])));
    assert!(!hides(index(&["name"])));
}

#[test]
fn binary_format_needs_equal_portable_types_no_checks_and_pgbraids_own_role() {
    let format = |example: Example| example.table().format;
    assert_eq!(format(Example::new()), Format::Binary);
    assert_eq!(format(Example::new().wider_key()), Format::Text);
    assert_eq!(format(keyed_by(pgbraid_core::relation::types::INTERVAL, -1)), Format::Text);
    assert_eq!(
        format(keyed_by(NUMERIC, -1).with(|it| it.target.columns[0].typmod = (8 << 16) + 6)),
        Format::Text
    );
    assert_eq!(format(Example::new().with_owners_code("write")), Format::Text);
}

#[test]
fn statements_run_as_the_owner_only_if_an_untrusted_owner_has_attached_code() {
    let access = |example: Example| example.table().access.clone();
    let with_code = || Example::new().with_owners_code("write");
    assert_eq!(access(Example::new()), Access::Trusted);
    assert_eq!(access(with_code()), Access::AsOwner(with_code().target.exposure.owner));
    assert_eq!(access(with_code().with(|it| it.target.exposure.code.clear())), Access::Guarded);
    assert_eq!(access(with_code().with(|it| it.policy.trust_table_owners = true)), Access::Trusted);
}

#[test]
fn the_default_policies_follow_what_is_published() {
    let policies = |coverage, on_missing| {
        let table =
            Example::new().with(|it| (it.coverage, it.policy.on_missing) = (coverage, on_missing)).table();
        (table.on_conflict, table.on_missing)
    };
    assert_eq!(policies(Coverage::Whole, None), (OnConflict::Stop, OnMissing::Stop));
    assert_eq!(policies(Coverage::Partial, None), (OnConflict::Stop, OnMissing::Skip));
    assert_eq!(policies(Coverage::Partial, Some(OnMissing::Stop)), (OnConflict::Stop, OnMissing::Stop));
    assert_eq!(policies(Coverage::UnevenFilters, None), (OnConflict::SourceWins, OnMissing::Skip));
}

#[test]
fn stamps_follow_the_order_of_the_primary_key() {
    let mut example = Example::new().in_group();
    example.relation.columns[1].key = true;
    example.target.indexes[0].keys = index(&["name", "id"]).keys;
    assert_eq!((&example.table().key, &example.table().stamps), (&vec![0, 1], &Some(vec![1, 0])));
}

#[test]
fn the_sources_catalog_is_read_only_if_the_stream_says_too_little() {
    let needs = |example: Example| needs_details(&example.relation, &example.target);
    assert!(!needs(Example::new()));
    assert!(needs(Example::new().with(|it| it.target.columns.push(column("own", INT4, "integer")))));
    assert!(needs(Example::new().with(|it| it.target.columns[2].generated = true)));
    assert!(needs(keyed_by(20_000, -1)));
}

fn mismatch(alter: impl FnOnce(&mut Example)) -> SchemaMismatch {
    Example::new().with(alter).bind().unwrap_err()
}

#[test]
fn an_unusable_target_table_is_refused() {
    let (other, names) = (TableName::new("public", "other"), vec!["x".to_owned()]);
    assert_eq!(Example::new().bind_to(None), Err(SchemaMismatch::MissingTable));
    assert_eq!(mismatch(|it| it.target.kind = "v".into()), SchemaMismatch::NotATable);
    assert_eq!(mismatch(|it| it.target.unlogged = true), SchemaMismatch::Unlogged);
    assert_eq!(mismatch(|it| it.target.name = other.clone()), SchemaMismatch::Renamed(other));
    assert_eq!(mismatch(|it| it.target.rules = names.clone()), SchemaMismatch::Rules(names.clone()));
    assert_eq!(
        mismatch(|it| it.target.needs_replica_role = names.clone()),
        SchemaMismatch::NeedsReplicaRole(names)
    );
    assert_eq!(mismatch(|it| it.policy.merges = true), SchemaMismatch::Unstamped);
    let without_primary_key = Example::new().in_group().with(|it| it.target.indexes[0].primary = false);
    assert_eq!(without_primary_key.bind(), Err(SchemaMismatch::Unstamped));
}

#[test]
fn columns_that_would_lose_values_are_refused() {
    assert_eq!(mismatch(|it| it.target.columns.truncate(1)), SchemaMismatch::MissingColumns(vec![1, 2]));
    assert_eq!(
        mismatch(|it| it.target.columns[1] = column("name", NAME, "name")),
        SchemaMismatch::LossyColumn(1)
    );
    assert_eq!(mismatch(|it| it.target.columns[2].generated = true), SchemaMismatch::TargetGenerates(2));

    let mut example = Example::new().with(|it| it.details.generated = vec!["note".into()]);
    assert!(example.bind().is_ok(), "the source sends the generated values");
    example.relation.columns.pop();
    assert_eq!(example.bind(), Err(SchemaMismatch::SourceGenerates("note".into())));
    example.details.has_column_list = true;
    assert_eq!(example.table().own_columns, ["note"]);
}

#[test]
fn code_that_cannot_run_as_its_owner_is_refused() {
    let restriction = |example: Example| match example.bind() {
        Err(SchemaMismatch::ForeignCode(denial)) => denial.obstacle,
        other => panic!("{other:?}"),
    };
    let mut not_member = Example::new().with_owners_code("write");
    not_member.target.exposure.obstacle = Some(Restriction::NotMember);
    assert_eq!(restriction(not_member), Restriction::NotMember);
    assert_eq!(restriction(keyed_by(20_000, -1).with_owners_code("type").in_group()), Restriction::KeyType);
}
