//! What pgbraid knows about built-in types. Their OIDs are the same in every version.

/// Whether equal values of a type always have equal bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Equality {
    Exact,
    /// Only if a length or scale pads every value in the same way.
    ExactWithTypmod,
    Loose,
}

/// Types whose binary form means the same on every supported version, with no OIDs inside.
///
/// `interval` is absent because 17 gave its extreme values the meaning of infinity.
const BINARY: [(u32, &str, Equality); 35] = [
    (BOOL, "bool", Equality::Exact),
    (BYTEA, "bytea", Equality::Exact),
    (CHAR, "char", Equality::Exact),
    (NAME, "name", Equality::Exact),
    (INT8, "int8", Equality::Exact),
    (INT2, "int2", Equality::Exact),
    (INT4, "int4", Equality::Exact),
    (TEXT, "text", Equality::Exact),
    (OID, "oid", Equality::Exact),
    (JSON, "json", Equality::Loose),
    (600, "point", Equality::Loose),
    (CIDR, "cidr", Equality::Exact),
    (FLOAT4, "float4", Equality::Loose),
    (FLOAT8, "float8", Equality::Loose),
    (MACADDR8, "macaddr8", Equality::Exact),
    (MONEY, "money", Equality::Exact),
    (MACADDR, "macaddr", Equality::Exact),
    (INET, "inet", Equality::Exact),
    (BPCHAR, "bpchar", Equality::ExactWithTypmod),
    (VARCHAR, "varchar", Equality::Exact),
    (DATE, "date", Equality::Exact),
    (TIME, "time", Equality::Exact),
    (TIMESTAMP, "timestamp", Equality::Exact),
    (TIMESTAMPTZ, "timestamptz", Equality::Exact),
    (TIMETZ, "timetz", Equality::Exact),
    (BIT, "bit", Equality::Exact),
    (VARBIT, "varbit", Equality::Exact),
    (NUMERIC, "numeric", Equality::ExactWithTypmod),
    (UUID, "uuid", Equality::Exact),
    (LSN, "pg_lsn", Equality::Exact),
    (JSONB, "jsonb", Equality::Loose),
    (3904, "int4range", Equality::Exact),
    (TSTZRANGE, "tstzrange", Equality::Exact),
    (DATERANGE, "daterange", Equality::Exact),
    (3926, "int8range", Equality::Exact),
];

const INTEGERS: [u32; 3] = [INT2, INT4, INT8];
const STRINGS: [u32; 2] = [TEXT, VARCHAR];

// The OIDs of the built-in types that have these names in SQL.
pub const BOOL: u32 = 16;
pub const BYTEA: u32 = 17;
pub const CHAR: u32 = 18;
pub const NAME: u32 = 19;
pub const INT8: u32 = 20;
pub const INT2: u32 = 21;
pub const INT4: u32 = 23;
pub const TEXT: u32 = 25;
pub const OID: u32 = 26;
pub const JSON: u32 = 114;
pub const XML: u32 = 142;
pub const CIDR: u32 = 650;
pub const FLOAT4: u32 = 700;
pub const FLOAT8: u32 = 701;
pub const MACADDR8: u32 = 774;
pub const MONEY: u32 = 790;
pub const MACADDR: u32 = 829;
pub const INET: u32 = 869;
pub const BPCHAR: u32 = 1042;
pub const VARCHAR: u32 = 1043;
pub const DATE: u32 = 1082;
pub const TIME: u32 = 1083;
pub const TIMESTAMP: u32 = 1114;
pub const TIMESTAMPTZ: u32 = 1184;
pub const INTERVAL: u32 = 1186;
pub const TIMETZ: u32 = 1266;
pub const BIT: u32 = 1560;
pub const VARBIT: u32 = 1562;
pub const NUMERIC: u32 = 1700;
pub const UUID: u32 = 2950;
pub const LSN: u32 = 3220;
pub const JSONB: u32 = 3802;
pub const TSRANGE: u32 = 3908;
pub const TSTZRANGE: u32 = 3910;
pub const DATERANGE: u32 = 3912;

/// Lower OIDs mean the same type on every server.
pub const FIRST_LOCAL_OID: u32 = 10_000;

/// Whether values of this type may be sent in binary between columns that both have it.
pub(super) fn has_portable_binary(oid: u32) -> bool {
    BINARY.iter().any(|&(known, ..)| known == oid)
}

/// The OID of a type that may be sent in binary, by its name in `pg_catalog`.
pub(crate) fn binary_type_named(name: &[u8]) -> Option<u32> {
    BINARY.iter().find(|(_, known, _)| known.as_bytes() == name).map(|&(oid, ..)| oid)
}

#[derive(Clone, Copy)]
pub(super) struct SqlType {
    pub(super) oid: u32,
    pub(super) typmod: i32,
}

impl SqlType {
    /// Whether two values of this source type are equal in a column of the target type only if their bytes are equal.
    pub(super) fn compares_as_bytes_in(self, target: Self) -> bool {
        let is_string = STRINGS.contains(&self.oid);
        if self.oid != target.oid {
            let keeps_integers =
                INTEGERS.contains(&target.oid) || (target.oid == NUMERIC && target.typmod == -1);
            return (INTEGERS.contains(&self.oid) && keeps_integers)
                || (is_string && STRINGS.contains(&target.oid));
        }
        // A smaller precision on the target rounds distinct values to one. A shorter length raises an error instead.
        let same_precision = self.typmod == target.typmod || target.typmod == -1 || is_string;
        let is_exact = |equality| {
            equality == Equality::Exact || (equality == Equality::ExactWithTypmod && self.typmod != -1)
        };
        same_precision && BINARY.iter().any(|&(oid, _, equality)| oid == self.oid && is_exact(equality))
    }
}
