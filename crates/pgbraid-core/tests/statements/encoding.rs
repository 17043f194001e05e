//! The bytes of parameters and of COPY data.

use pgbraid_core::apply::Verb;
use pgbraid_core::relation::types::{INT4, TEXT};
use pgbraid_core::statement::{Value, text_array};

use crate::support::*;

/// A one-dimensional array in binary format, given the bytes of its two elements.
fn array_of_two(element: u32, elements: &[u8]) -> Option<Vec<u8>> {
    Some([[1, 1, element, 2, 1].map(u32::to_be_bytes).as_flattened(), elements].concat())
}

fn text(value: &str) -> Option<Vec<u8>> {
    Some(value.into())
}

/// The input of a COPY of 200 equal rows.
fn copy_data(example: Example, row: [&str; 3]) -> Vec<u8> {
    set(&example.table(), Verb::Insert, vec![insert(row); 200]).remove(0).values.remove(0).unwrap()
}

#[test]
fn one_row_has_its_old_key_then_its_new_values_then_the_commit_lsn() {
    let table = Example::new().table();
    let sent = in_order(&table, update_from(["1", NULL, NULL], ["2", NULL, ""]), false);
    assert_eq!(sent[0].values, [text("1"), text("2"), None, text("")]);
    assert_eq!(in_order(&table, delete(["1", NULL, NULL]), true)[0].values, [text("1"), text("1/A0")]);
}

#[test]
fn arrays_have_the_columns_type_in_binary_format_and_text_otherwise() {
    for (example, key_type) in [(Example::new(), INT4), (Example::new().wider_key(), TEXT)] {
        let rows = vec![insert(["2", NULL, "\"\\"]), insert(["1", "", "b"])];
        let expected = [
            array_of_two(key_type, b"\0\0\0\x012\0\0\0\x011"),
            array_of_two(TEXT, b"\xFF\xFF\xFF\xFF\0\0\0\0"),
            array_of_two(TEXT, b"\0\0\0\x02\"\\\0\0\0\x01b"),
            text("2"),
        ];
        assert_eq!(set(&example.table(), Verb::Insert, rows)[0].values, expected);
    }
}

#[test]
fn arrays_for_the_owner_are_escaped_literals() {
    let rows = vec![insert(["1", NULL, r#"a"b\c"#]), insert(["2", "NULL", "{,}"])];
    let sent = set(&Example::new().with_owners_code("write").table(), Verb::Insert, rows);
    assert_eq!(sent[0].values, [r#"{"1","2"}"#, r#"{NULL,"NULL"}"#, r#"{"a\"b\\c","{,}"}"#, "2"].map(text));
}

#[test]
fn keys_are_sorted_as_numbers_and_absent_keys_expect_no_rows() {
    let rows = vec![delete(["10", NULL, NULL]), delete(["9", NULL, NULL])];
    let sent = set(&Example::new().wider_key().table(), Verb::Absent, rows);
    assert_eq!(sent[0].values, [array_of_two(TEXT, b"\0\0\0\x019\0\0\0\x0210"), text("0")]);
}

#[test]
fn a_rewrite_says_for_each_row_whether_a_value_is_unchanged() {
    let sent = set(
        &Example::new().table(),
        Verb::Rewrite,
        vec![update(["1", "a", UNCHANGED]), update(["2", "a", NULL])],
    );
    let (notes, keeps) = (array_of_two(TEXT, &[0xFF; 8]), array_of_two(TEXT, b"\0\0\0\x01t\0\0\0\x01f"));
    assert_eq!(sent[0].values[3..], [notes, keeps, text("2")]);
}

#[test]
fn parameters_can_be_packed_into_one_text_array() {
    let array = text_array(&[Value::text("a"), Value::optional(None::<&str>)]);
    assert_eq!(array.bytes.map(Vec::from), array_of_two(TEXT, b"\0\0\0\x01a\xFF\xFF\xFF\xFF"));
}

#[test]
fn binary_copy_has_a_header_counted_values_and_a_trailer() {
    let rows = b"\0\x03\0\0\0\x011\xFF\xFF\xFF\xFF\0\0\0\x02\t\\".repeat(200);
    let expected = [b"PGCOPY\n\xFF\r\n\0", &[0; 8][..], &rows, b"\xFF\xFF"].concat();
    assert_eq!(copy_data(Example::new(), ["1", NULL, "\t\\"]), expected);
}

#[test]
fn text_copy_escapes_separators_and_backslashes() {
    let data = copy_data(Example::new().wider_key(), ["", NULL, "\\N\t\r\né"]);
    assert_eq!(String::from_utf8(data).unwrap(), "\t\\N\t\\\\N\\t\\r\\né\n".repeat(200));
}

#[test]
fn copy_leaves_out_generated_columns() {
    let generated = || {
        Example::new()
            .with(|it| (it.target.columns[1].generated, it.details.generated) = (true, vec!["name".into()]))
    };
    assert_eq!(copy_data(generated().wider_key(), ["1", "a", "b"]), b"1\tb\n".repeat(200));
    assert!(copy_data(generated(), ["1", "a", "b"]).ends_with(b"\0\x02\0\0\0\x011\0\0\0\x01b\xFF\xFF"));
}
