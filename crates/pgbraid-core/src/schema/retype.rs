//! Writes the subcommand of `ALTER TABLE` that gives a column another type and keeps its values.

use crate::text::ident;

const NUMBERS: [&str; 6] = ["smallint", "integer", "bigint", "numeric", "real", "double precision"];
const STRINGS: [&str; 3] = ["text", "character varying", "character"];

/// A type as `format_type` prints it, without its modifier and its collation, and its `[]` if it is an array.
fn parts(declared: &str) -> (String, &'static str) {
    let name = declared.split(" COLLATE ").next().unwrap_or_default();
    let (name, array) = name.strip_suffix("[]").map_or((name, ""), |element| (element, "[]"));
    match name.split_once('(').zip(name.rsplit_once(')')) {
        Some(((before, _), (_, after))) if !after.contains('"') => (format!("{before}{after}"), array),
        _ => (name.into(), array),
    }
}

/// The value goes through text, as it does in the stream, unless an assignment cast is sure to exist. No cast names a
/// length, because an explicit cast would cut the values to it.
pub fn retype(column: &str, from: &str, to: &str) -> String {
    let (column, (old, old_array), (new, array)) = (ident(column), parts(from), parts(to));
    let is_number = |name: &str| NUMBERS.contains(&name) && old_array == array;
    let using = match &*new {
        _ if old == new && old_array == array => String::new(),
        _ if is_number(&old) && is_number(&new) => String::new(),
        _ if STRINGS.contains(&&*new) && (array.is_empty() || old_array == array) => String::new(),
        _ if old == "boolean" && is_number(&new) => format!(" USING {column}::integer{array}"),
        // These two names stand for a length of 1.
        "character" => format!(" USING {column}::text::text{array}"),
        "bit" => format!(" USING {column}::text::varbit{array}"),
        _ => format!(" USING {column}::text::{new}{array}"),
    };
    format!("ALTER COLUMN {column} TYPE {to}{using}")
}
