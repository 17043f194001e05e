//! Decides whether the source's values arrive unchanged in a target column of another type, which reads them as text.
//!
//! Most types refuse a value that they cannot hold. A type that rounds or cuts without an error gets a check for each
//! value. So a narrower column takes the values that fit, and replication blocks at one that does not.

use serde::Deserialize;

use super::catalog::TargetColumn;
use super::types::*;

/// A simple type inside a column's type: the type itself, an array's element, a composite's field or a range's subtype.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Leaf {
    /// The OID on the server that has the type.
    pub oid: u32,
    pub typmod: i32,
    /// The type as SQL, with its modifier. It is empty if only the stream has described the type.
    pub name: String,
    pub is_enum: bool,
    /// A letter for each type around it: `a` for an array, `c` for a composite type and `r` for a range.
    pub containers: String,
}

impl Leaf {
    /// A built-in type, which needs no catalog. `name` is the whole type as SQL, if that is known.
    pub fn built_in(oid: u32, typmod: i32, name: &str) -> Self {
        let (oid, name, containers) = match element_of(oid) {
            Some(element) => (element, name.trim_end_matches("[]"), "a"),
            None => (oid, name, ""),
        };
        Self { oid, typmod, name: name.into(), is_enum: false, containers: containers.into() }
    }

    fn is_string(&self) -> bool {
        matches!(self.oid, TEXT | VARCHAR | BPCHAR | NAME) || self.is_enum
    }
}

/// A condition on a value's text: two chains of casts give equal results.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ValueCheck {
    as_sent: String,
    as_stored: String,
    /// Whether the check names only built-in types, so that the source can evaluate it too.
    pub is_portable: bool,
}

impl ValueCheck {
    /// The condition that the value, given as SQL of type `text`, is stored unchanged. It is NULL for NULL.
    pub fn holds_for(&self, value: &str) -> String {
        format!("{value}{} = {value}{}", self.as_sent, self.as_stored)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Conversion {
    /// Each value arrives unchanged, or the target raises an error.
    Exact,
    /// The target would change the values that fail this check.
    Checked(ValueCheck),
    /// The target would change some values, and no check can tell which.
    Lossy,
}

/// The conversion from a source type with these leaves into the target's column.
pub fn conversion(source: &[Leaf], target: &TargetColumn) -> Conversion {
    let built_in = [Leaf::built_in(target.base_oid, target.typmod, &target.stored_type)];
    let target = if target.leaves.is_empty() { &built_in } else { &target.leaves[..] };
    // If the two types have different structures, any text may reach any of the target's leaves.
    let text = Leaf::built_in(TEXT, -1, "");
    let is_alike = source.iter().map(|leaf| &leaf.containers).eq(target.iter().map(|leaf| &leaf.containers));
    let mut each =
        target.iter().enumerate().map(|(at, ours)| of_leaf(if is_alike { &source[at] } else { &text }, ours));
    match target {
        [only] if matches!(&*only.containers, "" | "a") => each.next().expect("it has one leaf"),
        _ if each.all(|conversion| conversion == Conversion::Exact) => Conversion::Exact,
        _ => Conversion::Lossy,
    }
}

fn of_leaf(source: &Leaf, target: &Leaf) -> Conversion {
    let array = if target.containers.is_empty() { "" } else { "[]" };
    let stored = format!("::{}{array}", target.name);
    let check = |as_sent, as_stored| {
        Conversion::Checked(ValueCheck { as_sent, as_stored, is_portable: target.oid < FIRST_LOCAL_OID })
    };
    // Casts the sent and the stored value to a type that can hold both, and compares the results as text.
    let compared_as = |sql_type: &str| {
        check(format!("::{sql_type}{array}::text"), format!("{stored}::{sql_type}{array}::text"))
    };
    // A float goes through text, since its cast to numeric keeps only 15 digits. As numbers, 1.5 and 1.50 are equal.
    let as_number =
        |route: &str| check(format!("::numeric{array}"), format!("{stored}{route}::numeric{array}"));
    let is_integer = matches!(source.oid, INT2 | INT4 | INT8);
    let keeps_precision =
        source.oid == target.oid && time_precision(source.typmod) <= time_precision(target.typmod);
    if target.oid >= FIRST_LOCAL_OID {
        let is_unbounded = target.typmod < 0
            && (source.is_string() || source.name.starts_with(&format!("{}(", target.name)));
        let is_exact = target.is_enum || source.name == target.name || is_unbounded;
        return if is_exact { Conversion::Exact } else { check(String::new(), format!("{stored}::text")) };
    }
    match (source.oid, target.oid) {
        (from, to) if from == to && [source.typmod, -1].contains(&target.typmod) => Conversion::Exact,
        (_, CHAR | NAME) | (TSRANGE | TSTZRANGE, DATERANGE) | (TSTZRANGE, TSRANGE) => Conversion::Lossy,
        (_, VARCHAR | BPCHAR) if target.typmod < 0 => Conversion::Exact,
        (VARCHAR, VARCHAR | BPCHAR) if (0..=target.typmod).contains(&source.typmod) => Conversion::Exact,
        // A value that is too long is refused, unless the excess is blanks. Trailing blanks mean nothing in a char(n).
        (from, VARCHAR | BPCHAR) if from != BPCHAR && (source.is_string() || from == JSON) => {
            let bounded = format!("::varchar({}){array}::text{array}", target.typmod - 4);
            check(format!("::text{array}"), bounded)
        }
        (_, NUMERIC) if target.typmod < 0 || (is_integer && scale(target.typmod) >= 0) => Conversion::Exact,
        (NUMERIC, NUMERIC) if source.typmod >= 0 && scale(source.typmod) <= scale(target.typmod) => {
            Conversion::Exact
        }
        (INT2, FLOAT4) | (INT2 | INT4 | FLOAT4, FLOAT8) => Conversion::Exact,
        (_, NUMERIC | FLOAT4 | FLOAT8) => as_number("::text"),
        (_, MONEY) if !source.is_string() => as_number(""),
        (_, OID) if is_integer => compared_as("int8"),
        (DATE, TIMESTAMP | TIMESTAMPTZ) => Conversion::Exact,
        (_, TIMESTAMP | TIMESTAMPTZ | TIME | TIMETZ) if keeps_precision => Conversion::Exact,
        (TIMESTAMP, DATE | TIMESTAMP | TIMESTAMPTZ) => compared_as("timestamp"),
        (_, DATE | TIMESTAMP | TIMESTAMPTZ) => compared_as("timestamptz"),
        (DATE | TIMESTAMP | TIMESTAMPTZ, TIME | TIMETZ) => Conversion::Lossy,
        (_, TIME | TIMETZ) => compared_as("timetz"),
        (_, INTERVAL) if target.typmod >= 0 => compared_as("interval"),
        (DATERANGE, TSRANGE | TSTZRANGE) | (TSRANGE, TSTZRANGE) => Conversion::Exact,
        // These types refuse a text that they cannot hold.
        (_, INT2 | INT4 | INT8 | OID | BOOL | INTERVAL | MONEY | LSN | UUID) => Conversion::Exact,
        (_, TEXT | VARCHAR | BPCHAR | BYTEA | JSON | JSONB | XML) => Conversion::Exact,
        (_, BIT | VARBIT | INET | CIDR | MACADDR | MACADDR8) => Conversion::Exact,
        // Any other type must give back the text that it has read.
        _ => check(String::new(), format!("{stored}::text")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numeric(precision: i32, scale: i32) -> (u32, i32) {
        (NUMERIC, ((precision << 16) | (scale & 0x7ff)) + 4)
    }

    fn between((from, length): (u32, i32), (base_oid, typmod): (u32, i32)) -> Conversion {
        let target = TargetColumn { base_oid, typmod, stored_type: "t".into(), ..TargetColumn::default() };
        conversion(&[Leaf::built_in(from, length, "")], &target)
    }

    #[test]
    fn a_wider_type_needs_no_check_and_a_narrower_one_does() {
        for (narrow, wide) in [
            (numeric(8, 2), (NUMERIC, -1)),
            (numeric(8, -1), numeric(9, 1)),
            ((FLOAT4, -1), (FLOAT8, -1)),
            ((VARCHAR, 9), (TEXT, -1)),
            ((VARCHAR, 9), (VARCHAR, 14)),
            ((DATE, -1), (TIMESTAMP, -1)),
            ((TIMESTAMPTZ, 3), (TIMESTAMPTZ, -1)),
            ((1231, numeric(8, 2).1), (1231, -1)),
        ] {
            assert_eq!(between(narrow, wide), Conversion::Exact, "{narrow:?} into {wide:?}");
            assert!(matches!(between(wide, narrow), Conversion::Checked(_)), "{wide:?} into {narrow:?}");
        }
    }

    #[test]
    fn a_composite_type_with_a_narrower_field_is_lossy() {
        let field = |(oid, typmod)| Leaf { oid, typmod, containers: "c".into(), ..Leaf::default() };
        let fields = |second| [(INT4, -1), second].map(field);
        let leaves = fields(numeric(8, 2)).into();
        let target = TargetColumn { base_oid: 20_000, leaves, ..TargetColumn::default() };
        assert_eq!(conversion(&fields(numeric(6, 1)), &target), Conversion::Exact);
        assert_eq!(conversion(&fields((NUMERIC, -1)), &target), Conversion::Lossy);
    }
}
