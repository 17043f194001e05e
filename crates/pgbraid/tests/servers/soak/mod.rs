//! Random faults under load, with a reader that checks the prefix. `scripts/soak` runs it with any seed and length.
//!
//! The seed fixes the mode and the series of faults. Where each fault meets the stream is up to the machine.

mod disk;
mod load;
mod side;

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use pgbraid_sandbox::{Daemon, Shutdown, Subscriber, require_equal};

use self::disk::Disk;
use self::side::Side;
use crate::follow_schema::assert_same_schema;
use crate::support::{Background, pool, until};

/// The seed picks one. The last makes pgbraid a synchronous standby.
const MODES: [&[&str]; 5] =
    [&[], &["--follow-schema"], &["--two-phase"], &["--streaming=on", "--memory=1MB"], &[]];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Terminate,
    EndBackend,
    CutLink,
    FreezeLink,
    CrashSource,
    CrashTarget,
    FillSpool,
    FillTarget,
    FailOverTarget,
    FailOverSource,
}

/// Each fault with its weight. The slow ones are rare.
const FAULTS: [(Fault, usize); 11] = [
    (Fault::Kill, 20),
    (Fault::Terminate, 6),
    (Fault::EndBackend, 20),
    (Fault::CutLink, 20),
    (Fault::FreezeLink, 8),
    (Fault::CrashSource, 6),
    (Fault::CrashTarget, 8),
    (Fault::FillSpool, 5),
    (Fault::FillTarget, 5),
    (Fault::FailOverTarget, 1),
    (Fault::FailOverSource, 1),
];

struct Soak {
    daemon: Option<Daemon>,
    subscriber: Subscriber,
    flags: Vec<&'static str>,
    is_synchronous: bool,
    spool: Disk,
    source: Side,
    target: Side,
    rng: Rng,
}

impl Soak {
    fn new(seed: u64) -> Self {
        let [source, target] = pool::INSTALLATIONS.each_ref().map(Side::new);
        [&source, &target].iter().for_each(|side| side.db.run(&load::schema()));
        let (program, mode) = (env!("CARGO_BIN_EXE_pgbraid").into(), seed as usize % MODES.len());
        let subscriber = Subscriber {
            program,
            source: source.for_pgbraid(),
            target: target.for_pgbraid(),
            name: "sub".into(),
        };
        let mut flags = [MODES[mode], &["--keyless=full"]].concat();
        flags.retain(|flag| *flag != "--two-phase" || source.db.supports("two-phase decoding", 15));
        let (is_synchronous, rng) = (mode == MODES.len() - 1, Rng::with_seed(seed));
        Self { daemon: None, subscriber, flags, is_synchronous, spool: Disk::new(), source, target, rng }
    }

    fn start(&mut self) {
        let mut command = self.subscriber.command(&[&["run"], &self.flags[..]].concat());
        command.envs(self.spool.environment());
        self.daemon = Some(Daemon::spawn(command).unwrap());
    }

    fn require_running(&mut self) {
        assert!(!self.daemon.as_mut().unwrap().has_exited().unwrap(), "the daemon has exited");
    }

    fn await_arrivals(&mut self) {
        let mut first = None;
        until("new rows on the target", || {
            self.require_running();
            let count = self.target.db.attempt("SELECT max(n) FROM entry WHERE clerk = 1").ok();
            count.is_some_and(|count| *first.get_or_insert(count.clone()) != count)
        });
    }

    fn can_have(&self, fault: Fault) -> bool {
        fault != Fault::FailOverSource || (self.source.db.version() >= 17 && !self.is_synchronous)
    }

    fn inflict(&mut self, fault: Fault) {
        let (length, is_source) = (Duration::from_millis(self.rng.u64(100..1000)), self.rng.bool());
        let (side, mut rng) = (if is_source { &self.source } else { &self.target }, self.rng.fork());
        match fault {
            Fault::Kill => {
                self.daemon = None;
                self.start()
            }
            Fault::Terminate => {
                // Before it has set up its handler, a signal kills it.
                self.await_arrivals();
                self.daemon.take().unwrap().stop().unwrap();
                self.start()
            }
            Fault::EndBackend => drop(side.db.attempt(
                "SELECT pg_terminate_backend(pid) FROM (SELECT pid FROM pg_stat_activity
                 WHERE application_name ~ '^(pgbraid |sub$)' ORDER BY random() LIMIT 1) chosen",
            )),
            Fault::CutLink => side.link.reset(|| rng.bool()),
            Fault::FreezeLink => {
                // The longer freeze outlasts the daemon's lease.
                let _frozen = side.link.freeze();
                sleep(if rng.u8(..12) == 0 { Duration::from_secs(6) } else { length })
            }
            Fault::CrashSource => self.source.restart(Shutdown::Immediate),
            Fault::CrashTarget => self.target.restart(Shutdown::Immediate),
            Fault::FillSpool => self.spool.while_full(|| sleep(length)),
            Fault::FillTarget => {
                // A daemon that cannot write its state when it starts exits, as it should.
                self.await_arrivals();
                self.target.disk.while_full(|| sleep(length));
                if self.target.db.attempt("SELECT").is_err() {
                    self.target.restart(Shutdown::Immediate);
                }
            }
            Fault::FailOverTarget => {
                self.await_arrivals();
                self.target.fail_over(None)
            }
            Fault::FailOverSource => {
                self.await_arrivals();
                self.source.fail_over(Some("sub"))
            }
        }
    }

    fn run(&mut self, seed: u64, faults: impl Iterator<Item = Fault>) -> BTreeMap<Fault, usize> {
        let follows_schema = self.flags.contains(&"--follow-schema");
        self.start();
        self.subscriber.succeed(&["wait", "--timeout=60"]).unwrap();
        if self.is_synchronous {
            self.source.server.configure("synchronous_standby_names", "sub").unwrap();
        }
        let (application, reader) =
            (load::application(&self.source.db, seed, follows_schema), load::reader(&self.target.db));
        let mut counts = BTreeMap::new();
        for fault in faults {
            println!("{fault:?}");
            self.require_running();
            self.inflict(fault);
            *counts.entry(fault).or_default() += 1;
            // Half of the faults come while pgbraid is still recovering from the last one.
            match self.rng.bool() {
                true => self.await_arrivals(),
                false => sleep(Duration::from_millis(self.rng.u64(..300))),
            }
        }
        self.await_arrivals();
        reader.await_more(1);
        // A client may be waiting for a transaction that another client has left prepared.
        let db = self.source.db.clone();
        let finisher = Background::repeat([move || db.attempt("COMMIT PREPARED 'soak'").is_ok()]);
        drop(application);
        drop(finisher);
        self.source.db.attempt("COMMIT PREPARED 'soak'").ok();
        self.subscriber.succeed(&["wait", "--timeout=120"]).unwrap();
        let (source, target) = (&self.source.db.clone(), &self.target.db.clone());
        require_equal(source, target, &[]).unwrap();
        assert_eq!(target.count("pg_prepared_xacts"), 0);
        if follows_schema {
            assert_same_schema(source, target);
        }
        println!("{} transfers arrived", target.count("entry"));
        counts
    }
}

impl Drop for Soak {
    fn drop(&mut self) {
        if let Some(daemon) = self.daemon.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("the last daemon's log:\n{}", daemon.log());
        }
    }
}

/// Without `PGBRAID_SOAK=SEED:FAULTS` it has each kind of fault once.
#[test]
fn random_faults_keep_the_prefix_and_end_equal() {
    let given = std::env::var("PGBRAID_SOAK").ok().map(|text| {
        let numbers =
            text.split_once(':').and_then(|(seed, count)| Some((seed.parse().ok()?, count.parse().ok()?)));
        numbers.expect("PGBRAID_SOAK must look like 7:100")
    });
    let seed = given.map_or(1, |(seed, _)| seed);
    let mut soak = Soak::new(seed);
    let (kinds, mut rng) =
        (FAULTS.into_iter().filter(|&(fault, _)| soak.can_have(fault)), Rng::with_seed(seed));
    let faults: Vec<Fault> = match given {
        None => kinds.map(|(fault, _)| fault).collect(),
        Some((_, count)) => {
            let weighted: Vec<Fault> = kinds.flat_map(|(fault, weight)| vec![fault; weight]).collect();
            (0..count).map(|_: usize| weighted[rng.usize(..weighted.len())]).collect()
        }
    };
    let counts = soak.run(seed, faults.into_iter());
    println!("seed {seed} with {:?} survived {counts:?}", soak.flags);
}
