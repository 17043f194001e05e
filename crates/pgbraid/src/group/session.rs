//! A command's transaction on one node, which keeps the application and the links from writing while it lasts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::group::{NodeRecord, NodeState};
use pgbraid_core::relation::{Policy, Table, TargetTable, bind_alike};
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{TableName, array, list};
use pgbraid_pq::Interrupt;

use super::{Group, Node, links};
use crate::apply::DirectWriter;
use crate::catalog::target::{self, Wanted};
use crate::catalog::{expand, publication};
use crate::check::origins;
use crate::pg::{Db, Error, Kind, Result, Target, sqlstate};
use crate::privilege;
use crate::state::{install, origin, ownership, stamped};

/// A node asks for its locks again and again for this long, while the other nodes keep theirs. With the longest lock
/// timeout, that is still less than the usual `deadlock_timeout`, so no transaction of the application is cancelled.
const LOCKING_TIME: Duration = Duration::from_millis(500);
pub const FIRST_LOCK_TIMEOUT: Duration = Duration::from_millis(25);
pub const LONGEST_LOCK_TIMEOUT: Duration = Duration::from_millis(400);

pub struct GroupTable {
    pub described: TargetTable,
    /// A table that cannot be bound is a fault only if it has writes to transfer.
    pub bound: Result<Arc<Table>, Problem>,
}

pub struct NodeSession<'a> {
    pub node: &'a Node,
    pub record: NodeRecord,
    pub db: Db,
    /// A second connection, for what must not wait for the transaction's end.
    pub side: Db,
    /// Whether `db` has switched triggers and foreign keys off.
    pub is_replica: bool,
    pub tables: BTreeMap<TableName, GroupTable>,
    pub writer: DirectWriter,
    origin: Option<String>,
}

pub fn is_locked(error: &Error) -> bool {
    error.has_code(sqlstate::LOCK_NOT_AVAILABLE) || error.has_code(sqlstate::DEADLOCK_DETECTED)
}

fn group_tables(db: &mut Db, record: &NodeRecord) -> Result<Vec<Published>> {
    let (mut published, stamped) = (publication::tables(db, &record.publications)?, stamped::all(db)?);
    published.retain(|table| stamped.contains_key(&table.oid));
    Ok(published)
}

impl<'a> NodeSession<'a> {
    pub fn open(group: &Group, node: &'a Node, trusts_owners: bool) -> Result<Self> {
        let (side, record) = group.connect(node, &Interrupt::default())?;
        Self::with(side, record, node, trusts_owners).map_err(|error| node.context(error))
    }

    fn with(side: Db, record: Option<NodeRecord>, node: &'a Node, trusts_owners: bool) -> Result<Self> {
        let absent = Problem::new("it is not a member of the group yet")
            .hint("To wait until the node is a member:")
            .command("group wait");
        let record =
            record.filter(|it| it.standing == NodeState::Member).ok_or(Kind::Refused.because(absent))?;
        let purpose = format!("group command {}", record.group);
        let (Target { is_replica, .. }, mut db) =
            Target::open(&node.server(), None, &purpose, &Interrupt::default())?;
        if !trusts_owners {
            install::require_trusted_owner(&mut db)?;
        }
        if let Some(problem) = origins::lacks_group_functions(&mut db)? {
            return Err(Kind::Refused.because(problem));
        }
        let published = group_tables(&mut db, &record)?;
        let wanted: Vec<_> =
            published.iter().map(|it| Wanted { oid: Some(it.oid), name: &it.name }).collect();
        let policy = Policy { trust_table_owners: trusts_owners, merges: true, ..Policy::default() };
        let bind = |described: TargetTable| {
            let mut names: Vec<&str> =
                described.columns.iter().filter(|it| !it.generated).map(|it| &*it.name).collect();
            names.sort_unstable();
            let bound = bind_alike(&described, names.into_iter(), policy)
                .map(|it| Arc::new(Table { id: it.oid, ..it }));
            (described.name.clone(), GroupTable { described, bound })
        };
        let tables: BTreeMap<_, _> =
            target::describe(&mut db, &wanted)?.into_iter().flatten().map(bind).collect();
        // A transaction that has created these functions could not be prepared.
        privilege::enable(&mut db, tables.values().flat_map(|it| &it.bound).map(|it| &it.access))?;
        Ok(Self { node, record, db, side, is_replica, tables, writer: DirectWriter::default(), origin: None })
    }

    /// Begins the transaction, with locks that stop DDL and cancel autovacuum, and that hold up no read or write.
    pub fn begin(&mut self) -> Result<()> {
        let locks = self.tables.keys().map(|name| format!("LOCK {name} IN SHARE UPDATE EXCLUSIVE MODE;"));
        self.db.execute(&format!(
            "BEGIN; SELECT set_config('lock_timeout', (setting::int8 + 500)::text, true) FROM pg_settings WHERE name = 'deadlock_timeout'; {}",
            locks.collect::<String>()
        ))
        .map(drop)
    }

    /// Stops all writes to the group's tables, and all reads of those that `is_exclusive` picks.
    ///
    /// A transaction that has one table and waits for another can keep a request waiting until it times out. So the tables
    /// are tried in another order each time.
    pub fn lock_tables(
        &mut self,
        timeout: Duration,
        is_exclusive: impl Fn(&TableName) -> bool,
    ) -> Result<()> {
        let lock = |name| {
            format!("LOCK {name} IN {}EXCLUSIVE MODE;", if is_exclusive(name) { "ACCESS " } else { "" })
        };
        let (mut locks, started): (Vec<String>, _) = (self.tables.keys().map(lock).collect(), Instant::now());
        self.db.execute(&format!("SET LOCAL lock_timeout = {}; SAVEPOINT locking", timeout.as_millis()))?;
        loop {
            fastrand::shuffle(&mut locks);
            match self.db.execute(&(locks.concat() + "RELEASE locking")) {
                Ok(_) => break,
                Err(error) if is_locked(&error) && started.elapsed() < LOCKING_TIME => {
                    self.db.execute("ROLLBACK TO locking")?
                }
                Err(error) => return Err(self.with_lock_holders(error)),
            };
        }
        self.db.execute(&format!("SET LOCAL lock_timeout = {}", LONGEST_LOCK_TIMEOUT.as_millis())).map(drop)
    }

    fn with_lock_holders(&mut self, error: Error) -> Error {
        let sql = "WITH RECURSIVE {tree}
                   SELECT DISTINCT coalesce('process ' || pid, 'a prepared transaction') FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
                   WHERE granted AND relation IN (SELECT oid FROM tree) AND pid IS DISTINCT FROM $2::int
                     AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                     AND (xact_start > now() - interval '500 ms') IS NOT TRUE";
        let (tables, sql) = (array(self.tables.values().map(|it| it.described.oid)), expand(sql, &self.side));
        match self.side.column::<String>(&sql, &[&tables, &self.db.pid.to_string()]).unwrap_or_default() {
            holders if holders.is_empty() => error,
            holders => {
                error.map(|it| it.detail(format!("The group's tables are in use by {}.", list(holders))))
            }
        }
    }

    /// Fails if a table has joined the group since the session was opened, because that table is not locked.
    pub fn require_same_tables(&mut self) -> Result<()> {
        let is_known =
            |it: &&Published| self.tables.get(&it.name).is_some_and(|known| known.described.oid == it.oid);
        match group_tables(&mut self.side, &self.record)?.iter().find(|table| !is_known(table)) {
            Some(table) => {
                let problem = Problem::new(format!("{} has joined the group meanwhile", table.name));
                Err(Kind::Transient.because(problem).with_code(sqlstate::OBJECT_IN_USE))
            }
            None => Ok(()),
        }
    }

    /// Ends the links' streams, which cannot start again before the transaction ends. From here on, the other nodes do not
    /// get what it writes.
    pub fn take_over_links(&mut self) -> Result<()> {
        let links = links::all(&mut self.db)?;
        for link in &links {
            self.db.query(
                "UPDATE pgbraid.progress SET epoch = epoch + 1 WHERE subscription = $1",
                &[&link.name],
            )?;
            ownership::evict_writers(&mut self.db, &link.name)?;
        }
        let unlinked = Problem::new("it has no link yet")
            .hint("To wait until the node has a link:")
            .command("group wait");
        self.origin =
            origin::mark_session(&mut self.db, links.first().ok_or(Kind::Refused.because(unlinked))?)?;
        Ok(())
    }

    /// Ends the transaction's writes to the group's tables, and gives the links their replication origin back.
    pub fn finish_writing(&mut self) -> Result<()> {
        self.db.execute("SET CONSTRAINTS ALL IMMEDIATE")?;
        self.origin.take().map_or(Ok(()), |name| origin::release(&mut self.db, &name))
    }
}
