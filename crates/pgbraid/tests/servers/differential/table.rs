//! A random table, and random statements for it.
//!
//! Keys and values are SQL expressions in which `#` stands for an integer, so one statement can
//! address a row or a range of them whatever the types.

use fastrand::Rng;

use super::{once_in, pick};

/// A type, and the value that it has for an integer.
type Kind = (&'static str, &'static str);

pub const PRELUDE: &str = "
    CREATE EXTENSION citext;
    CREATE TYPE mood AS ENUM ('a', 'b', 'c');
    CREATE TYPE pair AS (x int, y text);
    CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'";

/// The `~` in a key is another integer, which changes its bytes but not which keys it equals.
const KEYS: [Kind; 6] = [
    ("int", "#"),
    ("int8", "# * 5000000000"),
    ("text", "'k' || #"),
    ("uuid", "md5(#::text)::uuid"),
    ("numeric", "round(#, ~ % 3)"),
    ("citext", "(substr('kK', 1 + ~ % 2, 1) || #)::citext"),
];
const BINARY_KEYS: usize = 5;

const VALUES: [Kind; 13] = [
    ("int", "#"),
    ("text", "repeat(E'\\\\é\\t\"', # % 30)"),
    ("float8", "(# % 3 - 1) * -0.1::float8"),
    ("numeric", "round(# % 2, # % 4)"),
    ("bytea", "int4send(#)"),
    ("json", "json_build_array(#)"),
    ("timestamptz", "to_timestamp(# * 1000.5)"),
    ("char(4)", "(# % 100)::text"),
    ("mood", "(enum_range(NULL::mood))[# % 4]"),
    ("int[]", "array_fill(#, ARRAY[# % 3, 2])"),
    ("pair", "ROW(nullif(# % 2, 0), NULL)::pair"),
    ("interval", "make_interval(days => # % 2, hours => -24 * (# % 3))"),
    ("box", "box(point(0, 0), point(# % 5, 1))"),
];
const BINARY_VALUES: usize = 8;

/// Two in three are stored out of line.
const TOASTED: Kind = ("text", "repeat(md5(#::text), 70 * (# % 3))");
/// Most statements use only this many keys, so that they touch the same rows.
const HOT_KEYS: u32 = 40;

#[derive(Clone, Copy, PartialEq)]
enum Identity {
    PrimaryKey,
    CompositeKey,
    Index,
    FullWithKey,
    FullWithDeferrableKey,
    FullWithIndex,
    FullBare,
}

pub struct Table {
    name: String,
    key: Kind,
    values: Vec<Kind>,
    identity: Identity,
    /// Whether the column `u` has a unique index.
    has_second_index: bool,
    /// On the source and on the target; 0 for a plain table.
    partitions: [u32; 2],
    /// Whether the target has the columns in reverse, and one of its own.
    is_rearranged: bool,
    has_trigger: bool,
}

impl Table {
    pub fn random(rng: &mut Rng, number: usize, needs_text: bool) -> Self {
        use Identity::*;
        let (keys, kinds) = if needs_text {
            (&KEYS[..], &VALUES[..])
        } else {
            (&KEYS[..BINARY_KEYS], &VALUES[..BINARY_VALUES])
        };
        let identity = match rng.bool() {
            true => pick(rng, &[PrimaryKey, PrimaryKey, CompositeKey, Index]),
            false => pick(rng, &[PrimaryKey, FullWithKey, FullWithDeferrableKey, FullWithIndex, FullBare]),
        };
        let is_divided = identity != Index && once_in(rng, 3);
        Self {
            name: format!("t{number}"),
            key: pick(rng, keys),
            values: (0..rng.usize(1..=4))
                .map(|_| if once_in(rng, 4) { TOASTED } else { pick(rng, kinds) })
                .collect(),
            identity,
            has_second_index: !is_divided && rng.bool(),
            partitions: [(); 2].map(|()| if is_divided { pick(rng, &[0, 2, 3]) } else { 0 }),
            is_rearranged: once_in(rng, 3),
            has_trigger: once_in(rng, 10),
        }
    }

    pub fn source_ddl(&self) -> String {
        self.ddl(self.columns(), self.partitions[0])
    }

    /// Partitions that are published as themselves must be the same on the target.
    pub fn target_ddl(&self, via_root: bool) -> String {
        let mut columns = self.columns();
        if self.is_rearranged {
            columns.reverse();
            columns.push("own int DEFAULT 1".into());
        }
        let mut ddl = self.ddl(columns, self.partitions[usize::from(via_root || self.partitions[0] == 0)]);
        if self.has_trigger {
            ddl += &format!(
                "; CREATE TRIGGER pass AFTER INSERT OR UPDATE OR DELETE ON {0} FOR EACH ROW EXECUTE FUNCTION pass();
                 ALTER TABLE {0} ENABLE ALWAYS TRIGGER pass",
                self.name
            );
        }
        ddl
    }

    fn columns(&self) -> Vec<String> {
        let values = self.values.iter().enumerate().map(|(at, (sql_type, _))| format!("v{at} {sql_type}"));
        [format!("k {} NOT NULL", self.key.0), "k2 int NOT NULL".into(), "u int".into()]
            .into_iter()
            .chain(values)
            .collect()
    }

    fn ddl(&self, columns: Vec<String>, partitions: u32) -> String {
        let name = &self.name;
        let division = if partitions > 0 { " PARTITION BY HASH (k)" } else { "" };
        let mut ddl = vec![format!("CREATE TABLE {name} ({}){division}", columns.join(", "))];
        let toasted = self.values.iter().enumerate().filter(|(_, kind)| **kind == TOASTED);
        ddl.extend(toasted.map(|(at, _)| format!("ALTER TABLE {name} ALTER v{at} SET STORAGE EXTERNAL")));
        let mut family = vec![name.clone()];
        for part in 0..partitions {
            let bounds = format!("FOR VALUES WITH (MODULUS {partitions}, REMAINDER {part})");
            ddl.push(format!("CREATE TABLE {name}_{part} PARTITION OF {name} {bounds}"));
            family.push(format!("{name}_{part}"));
        }
        let (index, identity) = match self.identity {
            Identity::PrimaryKey => ("ALTER TABLE @ ADD PRIMARY KEY (k)", "DEFAULT"),
            Identity::CompositeKey => ("ALTER TABLE @ ADD PRIMARY KEY (k2, k)", "DEFAULT"),
            Identity::Index => ("CREATE UNIQUE INDEX @_k ON @ (k)", "USING INDEX @_k"),
            Identity::FullWithKey => ("ALTER TABLE @ ADD PRIMARY KEY (k)", "FULL"),
            Identity::FullWithDeferrableKey => ("ALTER TABLE @ ADD PRIMARY KEY (k) DEFERRABLE", "FULL"),
            Identity::FullWithIndex => ("CREATE INDEX ON @ (k, u)", "FULL"),
            Identity::FullBare => ("", "FULL"),
        };
        ddl.push(index.into());
        ddl.extend(family.iter().map(|member| format!("ALTER TABLE {member} REPLICA IDENTITY {identity}")));
        ddl.extend(self.has_second_index.then(|| "CREATE UNIQUE INDEX ON @ (u)".into()));
        ddl.join("; ").replace('@', name)
    }

    fn key(&self, rng: &mut Rng, number: &str) -> String {
        self.key.1.replace('#', &format!("({number})")).replace('~', &rng.u32(..6).to_string())
    }

    fn value(&self, rng: &mut Rng, at: usize) -> String {
        match once_in(rng, 6) {
            true => format!("NULL::{}", self.values[at].0),
            false => self.values[at].1.replace('#', &format!("(g + {})", rng.u32(..3))),
        }
    }

    /// The rows that the table starts with.
    pub fn fill(&self, rng: &mut Rng) -> String {
        self.insert(rng, &format!("generate_series(0, {}) g", HOT_KEYS / 2))
    }

    fn insert(&self, rng: &mut Rng, numbers: &str) -> String {
        let values: Vec<String> = (0..self.values.len()).map(|at| self.value(rng, at)).collect();
        let key = self.key(rng, "g");
        let otherwise = match self.identity {
            Identity::FullWithDeferrableKey => {
                format!("WHERE NOT EXISTS (SELECT FROM {} WHERE k = {key})", self.name)
            }
            _ => "ON CONFLICT DO NOTHING".into(),
        };
        let unique = pick(rng, &["g", "g + 1", "NULL"]);
        format!(
            "INSERT INTO {} SELECT {key}, g % 2, {unique}, {} FROM {numbers} {otherwise}",
            self.name,
            values.join(", ")
        )
    }

    /// One row, a few, or enough for the source to stream the transaction.
    pub fn statement(&self, rng: &mut Rng) -> String {
        if once_in(rng, 50) {
            return format!("TRUNCATE {}", self.name);
        }
        let (first, count) = match rng.u32(..10) {
            0 => (HOT_KEYS / 2 + rng.u32(..600), rng.u32(200..700)),
            1..4 => (rng.u32(..HOT_KEYS), rng.u32(2..25)),
            _ => (rng.u32(..HOT_KEYS), 1),
        };
        self.change(rng, &format!("generate_series({first}, {}) g", first + count - 1))
    }

    /// Many small transactions on the hot keys.
    pub fn burst(&self, rng: &mut Rng) -> String {
        let mut body = String::new();
        for _ in 0..rng.u32(1..=4) {
            let row =
                format!("(SELECT (i * {} + {}) % {HOT_KEYS}) one(g)", rng.u32(..9), rng.u32(..HOT_KEYS));
            let commit = if rng.bool() { "COMMIT;" } else { "" };
            body += &format!(
                "BEGIN {}; EXCEPTION WHEN unique_violation THEN END; {commit} ",
                self.change(rng, &row)
            );
        }
        format!("DO $$ BEGIN FOR i IN 1..{} LOOP {body} COMMIT; END LOOP; END $$", rng.u32(5..60))
    }

    /// Changes the rows whose numbers `g` come from the `FROM` item `numbers`.
    fn change(&self, rng: &mut Rng, numbers: &str) -> String {
        let (name, own) = (&self.name, self.key(rng, "g"));
        let update = |set: &str, key: &str| format!("UPDATE {name} SET {set} FROM {numbers} WHERE k = {key}");
        let other = format!("g + {}", pick(rng, &[0, 1, 2, 7, 700]));
        let (neighbour, spare) = (self.key(rng, &other), self.key(rng, "-1 - g"));
        match rng.u32(..12) {
            0..3 => self.insert(rng, numbers),
            3..6 => {
                let at = rng.usize(..self.values.len());
                update(&format!("v{at} = {}", self.value(rng, at)), &own)
            }
            6 => update(&format!("k = {neighbour}, k2 = {}", rng.u32(..2)), &own),
            7 => [(&spare, &own), (&own, &neighbour), (&neighbour, &spare)]
                .map(|(to, from)| update(&format!("k = {to}"), from))
                .join("; "),
            8 => update(&format!("u = {other}"), &own),
            9 => format!(
                "UPDATE {name} SET u = NULL FROM {numbers} WHERE u = {other}; {}",
                update(&format!("u = {other}"), &own)
            ),
            // If several rows are equal, this changes only some of them.
            10 => format!(
                "DELETE FROM {name} WHERE (tableoid, ctid) IN
                 (SELECT DISTINCT ON (g) t.tableoid, t.ctid FROM {name} t, {numbers} WHERE k = {own})"
            ),
            _ => format!("DELETE FROM {name} USING {numbers} WHERE k = {own}"),
        }
    }
}
