//! One side of the soak: a server that can crash, fill its disk and fail over, behind addresses that stay the same.

use pgbraid_sandbox::{Cluster, Database, Installation, Shutdown};

use super::disk::Disk;
use crate::support::{Db, Proxy, pool, until};

pub struct Side {
    /// A session of the test, which the faults of `link` leave alone.
    pub db: Db,
    /// What pgbraid connects through.
    pub link: Proxy,
    pub disk: Disk,
    own_link: Proxy,
    pub server: Cluster,
}

impl Side {
    pub fn new(installation: &Installation) -> Self {
        let server =
            Cluster::new(installation, &[&pool::SETTINGS[..], &[("autovacuum", "on")]].concat()).unwrap();
        let (admin, [link, own_link]) = (server.admin(), [server.port(); 2].map(Proxy::to));
        admin
            .run("SELECT set_config(name, '1', false) FROM pg_settings WHERE name = 'scram_iterations'")
            .unwrap();
        admin.run(&format!("ALTER ROLE postgres PASSWORD '{}'", admin.password())).unwrap();
        let db = server.create_database("").unwrap().through(own_link.port()).into();
        let side = Self { db, link, disk: Disk::new(), own_link, server };
        side.restart(Shutdown::Fast);
        side
    }

    pub fn for_pgbraid(&self) -> Database {
        self.db.through(self.link.port())
    }

    /// A full disk may have stopped the server already.
    pub fn restart(&self, how: Shutdown) {
        self.server.stop(how).ok();
        until("the server to start", || self.server.start_with(&self.disk.environment()).is_ok());
        self.db.disconnect();
    }

    /// Makes a standby, crashes the server as soon as that is safe, and promotes the standby.
    ///
    /// `slot` is a logical slot that the standby has to keep. Otherwise the standby is synchronous.
    pub fn fail_over(&mut self, slot: Option<&str>) {
        self.db.run("SELECT pg_create_physical_replication_slot('spare', true)");
        let standby = self.server.standby().unwrap();
        standby.configure("primary_slot_name", "spare").unwrap();
        let (successor, flushed) = (
            Db::from(standby.database(&self.db.name)),
            "pg_stat_replication WHERE application_name = 'walreceiver'",
        );
        self.server.configure("synchronous_standby_names", "walreceiver").unwrap();
        self.db.until(&format!("SELECT sync_state = 'sync' FROM {flushed}"));
        if let Some(slot) = slot {
            self.server.configure("synchronized_standby_slots", "spare").unwrap();
            standby.configure("sync_replication_slots", "on").unwrap();
            let is_kept = format!(
                "SELECT synced AND NOT temporary FROM pg_replication_slots WHERE slot_name = '{slot}'"
            );
            until("the standby to have the slot", || {
                self.db.run("SELECT pg_log_standby_snapshot()");
                successor.holds(&is_kept)
            });
        }
        let lsn: String = self.db.value("SELECT pg_current_wal_lsn()");
        self.db.until(&format!("SELECT flush_lsn >= '{lsn}' FROM {flushed}"));
        self.server.stop(Shutdown::Immediate).unwrap();
        standby.promote().unwrap();
        if slot.is_some() {
            standby.configure("sync_replication_slots", "off").unwrap();
        }
        self.server = standby;
        self.restart(Shutdown::Fast);
        [&self.link, &self.own_link].iter().for_each(|link| link.redirect(self.server.port()));
    }
}
