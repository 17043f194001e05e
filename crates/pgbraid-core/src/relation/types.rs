//! What pgbraid knows about built-in types. Their OIDs are the same in every version.

use Equality::{Exact, ExactWithTypmod, Loose};

use super::catalog::TargetColumn;

/// Whether equal values of a type always have equal bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Equality {
    Exact,
    /// Equal values have equal bytes only if the column has a length or scale, which pads them all in the same way.
    ExactWithTypmod,
    Loose,
}

struct BuiltIn {
    oid: u32,
    name: &'static str,
    /// The OID of the type's array, if the rules of conversion apply to its elements.
    array: Option<u32>,
    /// Set if the binary form means the same on every supported version, and has no OIDs inside.
    binary: Option<Equality>,
}

/// Defines `BUILT_IN`, and a constant for each type's OID.
macro_rules! built_in_types {
    ($($constant:ident = $oid:expr, $name:expr, $array:expr, $binary:expr;)*) => {
        $(pub const $constant: u32 = $oid;)*
        const BUILT_IN: &[BuiltIn] = &[$(BuiltIn { oid: $oid, name: $name, array: $array, binary: $binary }),*];
    };
}

built_in_types! {
    BOOL = 16, "bool", Some(1000), Some(Exact);
    BYTEA = 17, "bytea", None, Some(Exact);
    CHAR = 18, "char", Some(1002), Some(Exact);
    NAME = 19, "name", Some(1003), Some(Exact);
    INT8 = 20, "int8", Some(1016), Some(Exact);
    INT2 = 21, "int2", Some(1005), Some(Exact);
    INT4 = 23, "int4", Some(1007), Some(Exact);
    TEXT = 25, "text", Some(1009), Some(Exact);
    OID = 26, "oid", Some(1028), Some(Exact);
    JSON = 114, "json", Some(199), Some(Loose);
    XML = 142, "xml", None, None;
    POINT = 600, "point", None, Some(Loose);
    CIDR = 650, "cidr", None, Some(Exact);
    FLOAT4 = 700, "float4", Some(1021), Some(Loose);
    FLOAT8 = 701, "float8", Some(1022), Some(Loose);
    MACADDR8 = 774, "macaddr8", None, Some(Exact);
    MONEY = 790, "money", Some(791), Some(Exact);
    MACADDR = 829, "macaddr", None, Some(Exact);
    INET = 869, "inet", None, Some(Exact);
    BPCHAR = 1042, "bpchar", Some(1014), Some(ExactWithTypmod);
    VARCHAR = 1043, "varchar", Some(1015), Some(Exact);
    DATE = 1082, "date", Some(1182), Some(Exact);
    TIME = 1083, "time", Some(1183), Some(Exact);
    TIMESTAMP = 1114, "timestamp", Some(1115), Some(Exact);
    TIMESTAMPTZ = 1184, "timestamptz", Some(1185), Some(Exact);
    // `interval` is not sent in binary, because PostgreSQL 17 reads its extreme values as infinity.
    INTERVAL = 1186, "interval", Some(1187), None;
    TIMETZ = 1266, "timetz", Some(1270), Some(Exact);
    BIT = 1560, "bit", None, Some(Exact);
    VARBIT = 1562, "varbit", None, Some(Exact);
    NUMERIC = 1700, "numeric", Some(1231), Some(ExactWithTypmod);
    UUID = 2950, "uuid", Some(2951), Some(Exact);
    LSN = 3220, "pg_lsn", None, Some(Exact);
    JSONB = 3802, "jsonb", Some(3807), Some(Loose);
    INT4RANGE = 3904, "int4range", None, Some(Exact);
    TSRANGE = 3908, "tsrange", Some(3909), None;
    TSTZRANGE = 3910, "tstzrange", Some(3911), Some(Exact);
    DATERANGE = 3912, "daterange", Some(3913), Some(Exact);
    INT8RANGE = 3926, "int8range", None, Some(Exact);
}

const INTEGERS: [u32; 3] = [INT2, INT4, INT8];
const STRINGS: [u32; 2] = [TEXT, VARCHAR];

/// Lower OIDs mean the same type on every server.
pub const FIRST_LOCAL_OID: u32 = 10_000;

/// Whether values of this type may be sent in binary between columns that both have it.
pub(super) fn has_portable_binary(oid: u32) -> bool {
    BUILT_IN.iter().any(|it| it.oid == oid && it.binary.is_some())
}

/// The OID of a type that may be sent in binary, by its name in `pg_catalog`.
pub(crate) fn binary_type_named(name: &[u8]) -> Option<u32> {
    BUILT_IN.iter().find(|it| it.name.as_bytes() == name && it.binary.is_some()).map(|it| it.oid)
}

pub(super) fn element_of(array: u32) -> Option<u32> {
    BUILT_IN.iter().find(|it| it.array == Some(array)).map(|it| it.oid)
}

/// The digits after the point in a `numeric` with this modifier.
pub fn scale(typmod: i32) -> i32 {
    (((typmod - 4) & 0x7ff) ^ 0x400) - 0x400
}

/// The digits after the second in a time or timestamp with this modifier.
pub fn time_precision(typmod: i32) -> i32 {
    if typmod < 0 { 6 } else { typmod }
}

/// Whether two values of this source type are equal in the target's column only if their bytes are equal.
pub(super) fn compares_as_bytes(oid: u32, typmod: i32, target: &TargetColumn) -> bool {
    let (stored, is_string) = (target.base_oid, STRINGS.contains(&oid));
    if oid != stored {
        let keeps_integers = INTEGERS.contains(&stored) || (stored == NUMERIC && target.typmod == -1);
        return (INTEGERS.contains(&oid) && keeps_integers) || (is_string && STRINGS.contains(&stored));
    }
    // A smaller precision on the target rounds distinct values to one. A shorter length raises an error instead.
    let same_precision = typmod == target.typmod || target.typmod == -1 || is_string;
    let equality = BUILT_IN.iter().find(|it| it.oid == oid).and_then(|it| it.binary);
    same_precision && (equality == Some(Exact) || (equality == Some(ExactWithTypmod) && typmod != -1))
}
