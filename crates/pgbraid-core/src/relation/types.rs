//! What pgbraid knows about built-in types. Their OIDs are the same in every version.

/// When two values of a type are equal only if their bytes are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Equality {
    Exact,
    /// Exact once a length or scale pads every value alike.
    ExactWithTypmod,
    Loose,
}

/// Types whose binary form means the same on every supported version, with no OIDs inside.
///
/// `interval` is absent because 17 gave its extreme values the meaning of infinity.
const BINARY: [(u32, &str, Equality); 35] = [
    (16, "bool", Equality::Exact),
    (17, "bytea", Equality::Exact),
    (18, "char", Equality::Exact),
    (19, "name", Equality::Exact),
    (20, "int8", Equality::Exact),
    (21, "int2", Equality::Exact),
    (23, "int4", Equality::Exact),
    (25, "text", Equality::Exact),
    (26, "oid", Equality::Exact),
    (114, "json", Equality::Loose),
    (600, "point", Equality::Loose),
    (650, "cidr", Equality::Exact),
    (700, "float4", Equality::Loose),
    (701, "float8", Equality::Loose),
    (774, "macaddr8", Equality::Exact),
    (790, "money", Equality::Exact),
    (829, "macaddr", Equality::Exact),
    (869, "inet", Equality::Exact),
    (1042, "bpchar", Equality::ExactWithTypmod),
    (1043, "varchar", Equality::Exact),
    (1082, "date", Equality::Exact),
    (1083, "time", Equality::Exact),
    (1114, "timestamp", Equality::Exact),
    (1184, "timestamptz", Equality::Exact),
    (1266, "timetz", Equality::Exact),
    (1560, "bit", Equality::Exact),
    (1562, "varbit", Equality::Exact),
    (1700, "numeric", Equality::ExactWithTypmod),
    (2950, "uuid", Equality::Exact),
    (3220, "pg_lsn", Equality::Exact),
    (3802, "jsonb", Equality::Loose),
    (3904, "int4range", Equality::Exact),
    (3910, "tstzrange", Equality::Exact),
    (3912, "daterange", Equality::Exact),
    (3926, "int8range", Equality::Exact),
];

const INTEGERS: [u32; 3] = [INT2, INT4, INT8];
const STRINGS: [u32; 2] = [TEXT, VARCHAR];

pub use oids::*;

/// The OIDs of the built-in types that have these names in SQL.
#[allow(missing_docs)]
mod oids {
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
}

/// Lower OIDs mean the same type on every server.
pub const FIRST_LOCAL_OID: u32 = 10_000;

/// Whether values of this type may travel in binary between columns that both have it.
pub fn travels_in_binary(oid: u32) -> bool {
    BINARY.iter().any(|&(known, ..)| known == oid)
}

/// The OID of a type that travels in binary, by its name in `pg_catalog`.
pub fn binary_type_named(name: &[u8]) -> Option<u32> {
    BINARY.iter().find(|(_, known, _)| known.as_bytes() == name).map(|&(oid, ..)| oid)
}

/// Whether two source values (type and modifier) are equal on the target only if their bytes are.
pub fn keys_compare_as_bytes(source: (u32, i32), target: (u32, i32)) -> bool {
    if source.0 != target.0 {
        return (INTEGERS.contains(&source.0) && (INTEGERS.contains(&target.0) || target == (NUMERIC, -1)))
            || (STRINGS.contains(&source.0) && STRINGS.contains(&target.0));
    }
    // A smaller precision on the target rounds distinct values to one. A length only refuses them.
    let same_precision = source.1 == target.1 || target.1 == -1 || STRINGS.contains(&source.0);
    BINARY.iter().any(|&(oid, _, equality)| {
        oid == source.0
            && same_precision
            && (equality == Equality::Exact || (equality == Equality::ExactWithTypmod && source.1 != -1))
    })
}
