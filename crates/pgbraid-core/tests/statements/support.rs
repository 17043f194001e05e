//! An example table that each test alters, and a record of the statements that a step becomes.

use std::convert::Infallible;
use std::sync::Arc;

use pgbraid_core::Lsn;
use pgbraid_core::apply::{Change, Effect, Row, Step, Verb, Write};
use pgbraid_core::protocol::{Cell, Format, Identity, Relation, RelationColumn, Tuple};
use pgbraid_core::relation::types::{INT4, TEXT};
use pgbraid_core::relation::{
    Coverage, Exposure, Index, IndexKey, Policy, Role, SchemaMismatch, SourceDetails, SourceTable, Table,
    TargetColumn, TargetTable, bind,
};
use pgbraid_core::statement::{self, Method, Statement, Value, encode};
use pgbraid_core::text::TableName;

/// In a row, these stand for SQL NULL and for a TOASTed value that the source did not send.
pub const NULL: &str = "<null>";
pub const UNCHANGED: &str = "<unchanged>";
pub const COMMIT: Lsn = Lsn(0x1_0000_00A0);

/// The arguments of `bind`.
pub struct Example {
    pub relation: Relation,
    pub details: SourceDetails,
    pub coverage: Coverage,
    pub target: TargetTable,
    pub policy: Policy,
}

impl Example {
    /// `item (id integer PRIMARY KEY, name text, note text)` on both servers.
    pub fn new() -> Self {
        let name = TableName::new("public", "item");
        let columns = [("id", INT4, "integer"), ("name", TEXT, "text"), ("note", TEXT, "text")];
        let sent = columns.map(|(name, type_oid, _)| RelationColumn {
            name: name.into(),
            key: name == "id",
            type_oid,
            typmod: -1,
        });
        let stored = columns.map(|(name, oid, sql_type)| TargetColumn {
            not_null: name == "id",
            ..column(name, oid, sql_type)
        });
        let owner = Role { oid: 77, name: "app".into() };
        Self {
            relation: Relation { oid: 1, name: name.clone(), identity: Identity::Key, columns: sent.into() },
            details: SourceDetails::default(),
            coverage: Coverage::Whole,
            target: TargetTable {
                oid: 500,
                name,
                kind: "r".into(),
                columns: stored.into(),
                indexes: vec![Index { primary: true, ..unique_index(&["id"]) }],
                owned: true,
                exposure: Exposure {
                    owner,
                    is_trusted: true,
                    family: vec![500],
                    fingerprint: 42,
                    ..Exposure::default()
                },
                ..TargetTable::default()
            },
            policy: Policy::default(),
        }
    }

    pub fn with(mut self, alter: impl FnOnce(&mut Self)) -> Self {
        alter(&mut self);
        self
    }

    /// Sets `REPLICA IDENTITY FULL` on the source, and replaces the target's indexes.
    pub fn full(mut self, indexes: &[Index]) -> Self {
        self.relation.identity = Identity::Full;
        self.relation.columns.iter_mut().for_each(|column| column.key = true);
        self.target.indexes = indexes.into();
        self
    }

    /// Changes the type of `id` on the target only, which needs text format.
    pub fn wider_key(mut self) -> Self {
        self.target.columns[0] = TargetColumn { not_null: true, ..column("id", 20, "bigint") };
        self
    }

    /// Makes `name` a `varchar(5)` on the target, which would cut trailing blanks without an error.
    pub fn narrower_name(mut self) -> Self {
        let varchar = column("name", 1043, "character varying");
        self.target.columns[1] =
            TargetColumn { typmod: 9, stored_type: "character varying(5)".into(), ..varchar };
        self
    }

    /// Gives the table an untrusted owner, and code that runs at the given time.
    pub fn with_owners_code(mut self, runs: &str) -> Self {
        let code = serde_json::json!([{ "what": "a check", "runs": runs }]);
        self.target.exposure.code = serde_json::from_value(code).unwrap();
        self.target.exposure.is_trusted = false;
        self
    }

    pub fn in_group(mut self) -> Self {
        (self.policy.merges, self.target.stamped) = (true, true);
        self
    }

    pub fn bind(&self) -> Result<Table, SchemaMismatch> {
        self.bind_to(Some(&self.target))
    }

    pub fn bind_to(&self, target: Option<&TargetTable>) -> Result<Table, SchemaMismatch> {
        let Self { relation, details, coverage, .. } = self;
        let source = SourceTable {
            relation,
            base_type: &|oid| oid,
            details,
            name: &relation.name,
            coverage: *coverage,
        };
        bind(1, &source, target, self.policy)
    }

    pub fn table(&self) -> Arc<Table> {
        Arc::new(self.bind().unwrap())
    }
}

pub fn column(name: &str, oid: u32, sql_type: &str) -> TargetColumn {
    TargetColumn {
        name: name.into(),
        type_oid: oid,
        base_oid: oid,
        typmod: -1,
        base_type: sql_type.into(),
        stored_type: sql_type.into(),
        scalar: true,
        ..TargetColumn::default()
    }
}

pub fn index(columns: &[&str]) -> Index {
    let key = |&column: &&str| IndexKey {
        column: column.into(),
        operator: "OPERATOR(pg_catalog.=)".into(),
        collation: None,
        plain: true,
    };
    Index { keys: columns.iter().map(key).collect(), ..Index::default() }
}

pub fn unique_index(columns: &[&str]) -> Index {
    Index { constrains: true, identifies: true, ..index(columns) }
}

/// Values are never parsed, so the same bytes serve in both formats.
fn tuple(values: [&str; 3]) -> Option<Tuple> {
    let cells = values.map(|value| match value {
        NULL => Cell::Null,
        UNCHANGED => Cell::Unchanged,
        value => Cell::Value(value.as_bytes()),
    });
    Some(Tuple::new(cells, Format::Text))
}

pub fn insert(new: [&str; 3]) -> Row {
    Row { old: None, new: tuple(new) }
}

/// An update that keeps the key.
pub fn update(new: [&str; 3]) -> Row {
    update_from([new[0], NULL, NULL], new)
}

pub fn update_from(old: [&str; 3], new: [&str; 3]) -> Row {
    Row { old: tuple(old), new: tuple(new) }
}

pub fn delete(old: [&str; 3]) -> Row {
    Row { old: tuple(old), new: None }
}

/// Rows with the keys from 1 to `count`.
pub fn rows(count: usize, row: fn([&str; 3]) -> Row) -> Vec<Row> {
    (1..=count).map(|id| row([&id.to_string(), "a", "b"])).collect()
}

/// One statement, as a writer would send it.
pub struct Sent {
    /// A short description, such as `Update many sets [1, 2]`.
    pub summary: String,
    pub sql: String,
    /// The parameters, or the input of a COPY.
    pub values: Vec<Option<Vec<u8>>>,
}

/// The statements for distinct rows.
pub fn set(table: &Arc<Table>, verb: Verb, rows: Vec<Row>) -> Vec<Sent> {
    sent(&Step::Set { table: Arc::clone(table), verb, rows }, Method::Usual, &[])
}

/// The statements for one change. With `resolves`, the conflict policies act.
pub fn in_order(table: &Arc<Table>, row: Row, resolves: bool) -> Vec<Sent> {
    sent(
        &step_of(Effect::Row(Arc::clone(table), row)),
        if resolves { Method::Replay } else { Method::Usual },
        &[],
    )
}

pub fn step_of(effect: Effect) -> Step {
    Step::InOrder(vec![Change { commit: COMMIT, time: 0, barrier: false, effect }])
}

/// The statements for writes to a group's table. `answers` are the target's replies to the queries on its stamps.
pub fn merge(table: &Arc<Table>, rows: Vec<Row>, method: Method, answers: &[&[i32]]) -> Vec<Sent> {
    let writes = rows.into_iter().map(|row| Write { row, replaces: true, time: 5, commit: COMMIT }).collect();
    sent(&Step::Merge { table: Arc::clone(table), writes, rewrite: false }, method, answers)
}

pub fn sent(step: &Step, method: Method, answers: &[&[i32]]) -> Vec<Sent> {
    let (mut all, mut answers) = (Vec::new(), answers.iter());
    let owned = |values: Vec<Value<'_>>| values.into_iter().map(|value| value.bytes.map(Vec::from)).collect();
    let Ok(()) = encode::<Infallible>(step, method, &mut |statement, _| {
        let (summary, sql, values) = match statement {
            Statement::Ddl(_) => unreachable!("DDL is not encoded"),
            Statement::Shaped { table, shape, values } => {
                let mut summary = format!("{:?} {}", shape.verb, if shape.many { "many" } else { "one" });
                for (name, columns) in [("sets", &shape.sets), ("keeps", &shape.keeps)] {
                    summary.extend((!columns.is_empty()).then(|| format!(" {name} {columns:?}")));
                }
                summary.extend(shape.probes.then_some(" probes"));
                summary.extend(shape.resolution.map(|resolution| format!(" {}", resolution.word())));
                (summary, statement::statement(table, &shape), owned(values))
            }
            Statement::Copy { table, data, rows } => {
                (format!("Copy {rows}"), statement::copy_in(table), vec![Some(data)])
            }
            Statement::ConflictQuery { table, query, values, answer } => {
                if let Some(answer) = answer {
                    answer.extend_from_slice(answers.next().expect("the test gave too few answers"));
                }
                ("Stamps".into(), query.sql(table), owned(values))
            }
            Statement::AwaitClock(time) => ("Clock".into(), statement::AWAIT_CLOCK.into(), owned(vec![time])),
            Statement::Check { table, column, values } => {
                let sql = statement::value_check(table, column, "unnest($1::text[])");
                (format!("Check {column}"), sql, owned(vec![values]))
            }
            Statement::Plain(command) => (
                format!("As {}", command.role.map_or("pgbraid".into(), |role| role.name)),
                command.sql,
                Vec::new(),
            ),
            Statement::Skipped(_) => unreachable!("no test skips a transaction"),
        };
        all.push(Sent { summary, sql, values });
        Ok(())
    });
    all
}
