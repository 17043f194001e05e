//! Builds the SQL for a row's hash, which is equal on both servers exactly if the target holds the source's row.
//!
//! Hashing a row's text is several times slower than reading the row, so common types use the server's own hash
//! functions. Those are made for `=`, and miss some differences: `int8` and timestamps fold their two halves together,
//! `numeric` ignores its sign and scale, and -0 equals 0. Each such type is hashed in a form that keeps the difference.
//!
//! Every column has its own seed, and NULL counts as 0. The columns' hashes are hashed once more before the rows are
//! added up. Otherwise the sum would not change when two rows swap a value.

use crate::relation::types::*;
use crate::relation::{TargetColumn, ValueCheck};
use crate::text::ident;

/// The server recurses once for each operator in a chain, so long chains are split up with parentheses.
const CHAIN: usize = 40;

/// How the two servers differ, which decides the hash functions that give equal results on both.
#[derive(Debug, Clone, Copy, Default)]
pub struct HashMode {
    /// The servers store the same text in different encodings.
    pub recodes: bool,
    /// The servers' hash functions give different results for the same bytes, as with another byte order.
    pub hashes_differ: bool,
    /// Random for each comparison, so that a hash collision does not repeat.
    pub seed: u64,
}

/// The SQL for one column's hash on each side.
pub(super) struct Term {
    pub(super) source: String,
    pub(super) target: String,
}

/// The SQL for a value as its type's output function writes it. A cast to text may differ, or run the table owner's
/// code.
pub fn output(value: &str) -> String {
    format!("(CASE WHEN num_nulls({value}) = 0 THEN concat({value}) END)")
}

/// Combines the hashes of columns into one `int8`.
pub(super) fn combine<'a>(terms: impl IntoIterator<Item = &'a String>) -> String {
    let terms: Vec<String> = terms.into_iter().map(|term| format!("coalesce({term}, 0)")).collect();
    let chains: Vec<String> = terms.chunks(CHAIN).map(|chain| format!("({})", chain.join(" # "))).collect();
    format!("hashint4extended(0, {})", if chains.is_empty() { "0".into() } else { chains.join(" # ") })
}

impl HashMode {
    /// The hash of the column with this `number`. A source value that fails `check` equals no value on the target.
    pub(super) fn term(
        self,
        number: usize,
        source: &TargetColumn,
        target: &TargetColumn,
        check: Option<&ValueCheck>,
    ) -> Term {
        let fits = check
            .filter(|check| check.is_portable)
            .map(|check| check.holds_for(&output(&ident(&source.name))));
        let seed = self.seed.wrapping_add((number as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)) as i64;
        let (type_oid, source, target) = common_form(source, target);
        let (mut source, target) = (self.hash(&source, type_oid, seed), self.hash(&target, type_oid, seed));
        if let Some(fits) = fits {
            source = format!("CASE WHEN NOT ({fits}) THEN '{seed}'::int8 ELSE {source} END");
        }
        Term { source, target }
    }

    fn hash(self, value: &str, type_oid: u32, seed: i64) -> String {
        let wide_seed = format!("'{seed}'::int8");
        let text = |text: &str| self.hash_text(text, seed);
        let bytes = |bytes: &str| match self.hashes_differ {
            true => portable(bytes, seed),
            false => format!("hash_array_extended(ARRAY[{bytes}], {wide_seed})"),
        };
        match type_oid {
            INT2 | INT4 => format!("hashint4extended({value}, {wide_seed})"),
            BOOL => format!("hashint4extended({value}::bool::int4, {wide_seed})"),
            INT8 => format!("hashint8extended({value}, hashint8extended({value}::int8 >> 32, {wide_seed}))"),
            TEXT | VARCHAR => text(value),
            BPCHAR | NUMERIC | JSON => text(&format!("{value}::text")),
            JSONB if self.recodes => text(&ascii_json(value)),
            JSONB => text(&format!("{value}::text")),
            BYTEA => bytes(&format!("{value}::bytea")),
            DATE => bytes(&format!("date_send({value})")),
            TIME => bytes(&format!("time_send({value})")),
            TIMESTAMP => bytes(&format!("timestamp_send({value})")),
            TIMESTAMPTZ => bytes(&format!("timestamptz_send({value})")),
            UUID if !self.hashes_differ => format!("uuid_hash_extended({value}, {wide_seed})"),
            // The bytes of floats cannot be compared: a NaN that was replicated as text has lost its sign.
            FLOAT4 | FLOAT8 if !self.hashes_differ => format!(
                "CASE WHEN {value} = 0 THEN {} ELSE hashfloat8extended({value}, {wide_seed}) END",
                text(&output(value))
            ),
            _ => text(&output(value)),
        }
    }

    fn hash_text(self, text: &str, seed: i64) -> String {
        match (self.recodes, self.hashes_differ) {
            (true, _) => portable(&format!("convert_to({text}, 'UTF8')"), seed),
            (false, true) => portable(&format!("convert_to({text}, getdatabaseencoding())"), seed),
            (false, false) => format!("hashtextextended({text} COLLATE \"C\", '{seed}'::int8)"),
        }
    }
}

/// A hash of bytes that is the same on any machine.
fn portable(bytes: &str, seed: i64) -> String {
    let digest = format!("('x' || encode(substr(sha256({bytes}), 1, 8), 'hex'))::bit(64)::int8");
    format!("hashint4extended('{}'::int4, {digest})", seed as i32)
}

/// `jsonb` orders its keys by their bytes, which depend on the encoding. So it is parsed again with non-ASCII escaped.
fn ascii_json(value: &str) -> String {
    let octal = format!("encode(convert_to({value}::text, 'UTF8'), 'escape') COLLATE \"C\"");
    format!(r"replace(replace(replace({octal}, '\\', chr(1)), '\', '\u0001'), chr(1), '\')::jsonb::text")
}

/// Returns a common type, and the SQL for each side's column as that type.
///
/// Between different types a value is replicated as text. So the source casts its own text to the target's type, as the
/// target did. The cast has no length, because a length would cut the value without an error.
fn common_form(source: &TargetColumn, target: &TargetColumn) -> (u32, String, String) {
    let (ours, theirs) = (ident(&source.name), ident(&target.name));
    let is_integer = |oid| matches!(oid, INT2 | INT4 | INT8);
    let is_alike = source.base_oid == target.base_oid && [source.typmod, -1].contains(&target.typmod);
    let read_as = |sql_type: &str| format!("{}::{sql_type}", output(&ours));
    match (source.base_oid, target.base_oid) {
        (INT2 | INT4, INT2 | INT4) => (INT4, ours, theirs),
        (from, to) if is_integer(from) && is_integer(to) => (INT8, ours, theirs),
        (TEXT | VARCHAR, TEXT | VARCHAR) => (TEXT, ours, theirs),
        (_, TEXT | VARCHAR) => (TEXT, output(&ours), theirs),
        // In a `bpchar` without a length, trailing blanks are part of the value.
        (_, BPCHAR) if target.typmod == -1 => (TEXT, output(&ours), output(&theirs)),
        (_, FIRST_LOCAL_OID..) => (TEXT, output(&ours), output(&theirs)),
        (_, to) if is_alike => (to, ours, theirs),
        (_, to @ (BPCHAR | BIT | VARBIT)) => (to, read_as(&target.base_type), theirs),
        (_, to) => (to, read_as(&target.stored_type), theirs),
    }
}
