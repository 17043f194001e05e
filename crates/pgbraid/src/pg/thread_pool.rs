//! Runs a list of tasks on a few threads, each of which keeps its connections from one task to the next.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use pgbraid_pq::Interrupt;

use super::{Error, Kind, Result};

/// Starts `tasks` in order, and returns the first error.
///
/// After a [`Kind::Blocked`] error that worker reconnects and the other tasks go on. Any other error ends all tasks.
pub fn run<T: Sync, W>(
    tasks: &[T],
    workers: usize,
    interrupt: &Interrupt,
    connect: impl Fn(&Interrupt) -> Result<W> + Sync,
    work: impl Fn(&mut W, &T) -> Result<()> + Sync,
) -> Result<()> {
    let (next, first_error, abort) = (AtomicUsize::new(0), Mutex::new(None::<Error>), interrupt.child());
    let keep_if_first = |error| {
        first_error.lock().get_or_insert(error);
    };
    let serve = || -> Result<()> {
        let mut idle = None;
        while let Some(task) = tasks.get(next.fetch_add(1, Ordering::Relaxed)) {
            let mut worker = idle.take().map_or_else(|| connect(&abort), Ok)?;
            match work(&mut worker, task) {
                Ok(()) => idle = Some(worker),
                Err(error) if error.kind == Kind::Blocked => keep_if_first(error),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        for _ in 0..workers.min(tasks.len()) {
            scope.spawn(|| {
                if let Err(error) = serve() {
                    keep_if_first(error);
                    abort.raise();
                }
            });
        }
    });
    first_error.into_inner().map_or(Ok(()), Err)
}
