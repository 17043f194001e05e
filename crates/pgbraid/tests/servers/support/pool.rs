//! Pairs of servers, each lent to one test at a time.
//!
//! A test may crash and reconfigure its servers, and create slots, roles and prepared transactions.
//! All of that is undone when the pair comes back. The pair of a failed test is thrown away.

use std::sync::{LazyLock, Mutex};

use pgbraid_sandbox::{Cluster, Installation};

use super::{Db, until};

/// Without `fsync` an immediate stop still loses what a server has not written, but is over sooner.
pub const SETTINGS: [(&str, &str); 5] = [
    ("fsync", "off"),
    ("autovacuum", "off"),
    ("shared_buffers", "32MB"),
    ("max_wal_size", "256MB"),
    ("logical_decoding_work_mem", "64kB"),
];

static IDLE: Mutex<Vec<[Cluster; 2]>> = Mutex::new(Vec::new());

pub static INSTALLATIONS: LazyLock<[Installation; 2]> = LazyLock::new(|| {
    let versions = std::env::var("PGBRAID_TEST_VERSIONS").unwrap_or_default();
    let wanted = match versions.split_once(':') {
        None if versions.is_empty() => [None; 2],
        None => panic!("PGBRAID_TEST_VERSIONS must look like 14:18"),
        Some((source, target)) => [source, target].map(|major| Some(major.parse().expect("a major version"))),
    };
    wanted.map(|version| Installation::find(version).unwrap())
});

/// The source's server and the target's.
pub struct Lease(Option<[Cluster; 2]>);

impl Lease {
    pub fn take() -> Self {
        let idle = IDLE.lock().unwrap().pop();
        Self(Some(idle.unwrap_or_else(|| INSTALLATIONS.each_ref().map(create))))
    }

    pub fn servers(&self) -> &[Cluster; 2] {
        self.0.as_ref().expect("they are held until the lease ends")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(servers) = self.0.take().filter(|_| !std::thread::panicking()) {
            servers.iter().for_each(reset);
            IDLE.lock().unwrap().push(servers);
        }
    }
}

fn create(installation: &Installation) -> Cluster {
    let cluster = Cluster::new(installation, &SETTINGS).unwrap();
    if installation.version >= 16 {
        // Hashing the password would take a good part of every test.
        let admin = Db::from(cluster.admin());
        admin.run(&format!("SET scram_iterations = 1; ALTER ROLE postgres PASSWORD '{}'", admin.password()));
    }
    cluster
}

fn reset(cluster: &Cluster) {
    let admin = Db::from(cluster.admin());
    admin.run("SET synchronous_commit = local");
    let mut needs_restart = false;
    if admin.holds("SELECT count(*) > 0 FROM pg_file_settings WHERE sourcefile LIKE '%auto.conf'") {
        needs_restart = admin.holds(
            "SELECT bool_or(context = 'postmaster') FROM pg_file_settings f JOIN pg_settings USING (name)
             WHERE f.sourcefile LIKE '%auto.conf'",
        );
        admin.run("ALTER SYSTEM RESET ALL");
        admin.run("SELECT pg_reload_conf()");
    }
    until("the test's sessions to end", || {
        admin.holds(
            "SELECT count(pg_terminate_backend(pid)) = 0 FROM pg_stat_activity
             WHERE backend_type IN ('client backend', 'walsender') AND pid <> pg_backend_pid()",
        )
    });
    let leftovers = admin.rows(
        "SELECT database, format('ROLLBACK PREPARED %L', gid) FROM pg_prepared_xacts
         UNION ALL
         SELECT datname, format(step, subname) FROM pg_subscription JOIN pg_database d ON d.oid = subdbid,
             unnest(ARRAY['ALTER SUBSCRIPTION %I DISABLE', 'ALTER SUBSCRIPTION %I SET (slot_name = NONE)',
                          'DROP SUBSCRIPTION %I']) step",
    );
    for (database, sql) in leftovers.iter().filter_map(|row| row.split_once('|')) {
        cluster.database(database).run(sql).unwrap();
    }
    // A built-in subscription's worker may have connected again meanwhile.
    admin.until(
        "SELECT count(CASE WHEN active THEN pg_terminate_backend(active_pid)
                           ELSE pg_drop_replication_slot(slot_name) IS NOT NULL END) = 0
         FROM pg_replication_slots",
    );
    let drops = admin.rows(
        "SELECT format('DROP DATABASE %I (FORCE)', datname) FROM pg_database
         WHERE NOT datistemplate AND datname <> 'postgres'
         UNION ALL
         SELECT format('DROP OWNED BY %1$I; DROP ROLE %1$I', rolname) FROM pg_roles WHERE oid >= 16384",
    );
    drops.iter().for_each(|sql| admin.run(sql));
    if needs_restart {
        cluster.restart(pgbraid_sandbox::Shutdown::Fast).unwrap();
    }
}
