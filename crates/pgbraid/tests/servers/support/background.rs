//! Work that goes on while a test does something else.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use super::{Db, until};

/// A pause between steps, which leaves CPU time for what is being tested.
const PACE: Duration = Duration::from_millis(2);

/// Threads that repeat a step each. Dropping it ends them, and fails the test if a step panicked.
pub struct Background {
    threads: Vec<JoinHandle<()>>,
    is_over: Arc<AtomicBool>,
    successes: Arc<AtomicU64>,
}

impl Background {
    /// A step says whether it succeeded. It may fail, since tests crash servers.
    pub fn repeat(steps: impl IntoIterator<Item = impl FnMut() -> bool + Send + 'static>) -> Self {
        let (is_over, successes) = (Arc::<AtomicBool>::default(), Arc::<AtomicU64>::default());
        let threads = steps.into_iter().map(|mut step| {
            let (is_over, successes) = (Arc::clone(&is_over), Arc::clone(&successes));
            std::thread::spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    successes.fetch_add(step().into(), Ordering::Relaxed);
                    std::thread::sleep(PACE);
                }
            })
        });
        Self { threads: threads.collect(), is_over, successes }
    }

    /// Repeats each text in a session of its own, and returns once one has succeeded.
    #[track_caller]
    pub fn writers(db: &Db, texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let writers = Self::repeat(texts.into_iter().map(|sql| {
            let (db, sql) = (db.clone(), sql.into());
            move || db.attempt(&sql).is_ok()
        }));
        writers.await_more(1);
        writers
    }

    /// Waits for this many more steps to succeed.
    #[track_caller]
    pub fn await_more(&self, steps: u64) {
        let goal = self.successes.load(Ordering::Relaxed) + steps;
        until("background work to go on", || {
            assert!(!self.threads.iter().any(JoinHandle::is_finished), "a background step panicked");
            self.successes.load(Ordering::Relaxed) >= goal
        });
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        // After a failure a step may be waiting for a lock that only the servers' end frees.
        if !std::thread::panicking() {
            self.threads.drain(..).for_each(|thread| thread.join().expect("a background step panicked"));
        }
    }
}
