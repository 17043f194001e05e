//! Judges whether a target column can take the values of a different source type. Values travel as text.

use pgbraid_core::relation::types::*;

#[derive(Debug, Clone, Copy)]
pub struct ColumnType<'a> {
    /// For a domain, the OID of its base type.
    pub oid: u32,
    /// The length or precision, or -1. It is not known for a domain on the source.
    pub typmod: Option<i32>,
    pub name: &'a str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TypeMismatch {
    /// The target's type can read no value of the source's.
    Unreadable,
    /// The target's type refuses or rounds some values.
    Narrower,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Family {
    Integer,
    Fraction,
    Bool,
    Uuid,
    DateTime,
    Bytes,
    Text,
    Array,
    Other,
}

impl ColumnType<'_> {
    fn family(self) -> Family {
        match self.oid {
            INT2 | INT4 | INT8 => Family::Integer,
            FLOAT4 | FLOAT8 | NUMERIC => Family::Fraction,
            BOOL => Family::Bool,
            UUID => Family::Uuid,
            BYTEA => Family::Bytes,
            TEXT | BPCHAR | VARCHAR => Family::Text,
            DATE | TIMESTAMP | TIMESTAMPTZ => Family::DateTime,
            _ if self.name.ends_with("[]") => Family::Array,
            _ => Family::Other,
        }
    }
}

/// Compares two types that differ.
pub fn compare(source: ColumnType<'_>, target: ColumnType<'_>) -> TypeMismatch {
    use Family::{Array, Bool, Bytes, DateTime, Fraction, Integer, Text, Uuid};
    let is_narrower = match (source.family(), target.family()) {
        (Bool | Uuid | Bytes | Array, Integer | Fraction | DateTime)
        | (Uuid | Bytes | Array | DateTime, Bool)
        | (Integer | Bool | Bytes | Array | DateTime, Uuid)
        | (DateTime, Integer)
        | (Integer | Fraction | Bool | Uuid | DateTime | Bytes, Array) => return TypeMismatch::Unreadable,
        (Text, Integer | Fraction | Bool | Uuid | DateTime | Array)
        | (Fraction, Integer)
        | (Integer, Bool) => true,
        (Text, Text) => is_shorter(source, target),
        _ if source.oid == target.oid => is_shorter(source, target),
        (DateTime, DateTime) => target.oid == DATE,
        (Integer | Fraction, Integer | Fraction) => digits(target) < digits(source),
        _ => false,
    };
    if is_narrower { TypeMismatch::Narrower } else { TypeMismatch::Other }
}

/// About how many digits of a whole number the type keeps exactly.
fn digits(number: ColumnType<'_>) -> i32 {
    match (number.oid, number.typmod) {
        (INT2, _) => 5,
        (FLOAT4, _) => 7,
        (INT4, _) => 10,
        (FLOAT8, _) => 15,
        (INT8, _) => 19,
        (_, None | Some(-1)) => i32::MAX,
        (_, Some(typmod)) => whole_digits(typmod),
    }
}

/// The digits that a `numeric` with this modifier has before the point.
fn whole_digits(typmod: i32) -> i32 {
    ((typmod - 4) >> 16) - scale(typmod)
}

/// Whether the target's length or precision is less.
fn is_shorter(source: ColumnType<'_>, target: ColumnType<'_>) -> bool {
    let (Some(theirs), Some(ours @ 0..)) = (source.typmod, target.typmod) else { return false };
    match target.oid {
        TIMESTAMP | TIMESTAMPTZ | TIME | TIMETZ => ours < time_precision(theirs),
        _ if theirs < 0 => true,
        NUMERIC => whole_digits(ours) < whole_digits(theirs) || scale(ours) < scale(theirs),
        TEXT | BPCHAR | VARCHAR | VARBIT => ours < theirs,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(oid: u32, typmod: i32) -> ColumnType<'static> {
        ColumnType { oid, typmod: Some(typmod), name: "" }
    }

    fn numeric(precision: i32, scale: i32) -> ColumnType<'static> {
        of(NUMERIC, ((precision << 16) | (scale & 0x7ff)) + 4)
    }

    #[test]
    fn a_wider_type_is_only_another_type() {
        let pairs = [
            (of(INT4, -1), of(INT8, -1)),
            (of(INT4, -1), numeric(12, 2)),
            (of(FLOAT4, -1), of(FLOAT8, -1)),
            (of(1043, 9), of(25, -1)),
            (of(1043, 9), of(1043, 14)),
            (numeric(5, -2), numeric(9, 1)),
            (of(DATE, -1), of(1114, -1)),
            (of(1114, 3), of(1114, 6)),
        ];
        for (narrow, wide) in pairs {
            assert_eq!(compare(narrow, wide), TypeMismatch::Other, "{narrow:?} into {wide:?}");
        }
        for (narrow, wide) in pairs {
            assert_eq!(compare(wide, narrow), TypeMismatch::Narrower, "{wide:?} into {narrow:?}");
        }
    }

    #[test]
    fn only_a_type_that_can_read_no_value_is_unreadable() {
        let (uuid, text, array) =
            (of(2950, -1), of(25, -1), ColumnType { name: "integer[]", ..of(1007, -1) });
        for (source, target) in [(uuid, of(INT8, -1)), (of(INT4, -1), array), (array, of(INT4, -1))] {
            assert_eq!(compare(source, target), TypeMismatch::Unreadable);
        }
        for (source, target) in
            [(text, uuid), (uuid, text), (of(INT4, -1), of(16, -1)), (of(INT4, -1), of(DATE, -1))]
        {
            assert_ne!(compare(source, target), TypeMismatch::Unreadable);
        }
    }

    #[test]
    fn a_domain_of_unknown_length_is_not_called_wider() {
        assert_eq!(compare(ColumnType { typmod: None, ..of(1043, -1) }, of(1043, 9)), TypeMismatch::Other);
    }
}
