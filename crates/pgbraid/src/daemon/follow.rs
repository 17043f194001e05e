//! One stream: frames from the source into the engine, and its actions out to the writers.
//!
//! The walsender sends each message by itself. A reader that wakes for each one halves the source's
//! speed, so while nobody is waiting for the newest commit the socket is left to fill between reads.

use std::time::{Duration, Instant};

use pgbraid_core::Lsn;
use pgbraid_core::engine::{Action, Engine, Event, Halt};
use pgbraid_pq::Interrupt;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::crew::{Hands, Inbox, Report};
use super::helm::Helm;
use super::live_catalog::LiveCatalog;
use super::scout::{Fed, Scout};
use crate::error::{Error, Result};
use crate::source::server;
use crate::source::stream::Stream;
use crate::target::state::Lane;

/// How long the socket is left to fill while a batch is in flight.
const NAP: Duration = Duration::from_millis(1);
/// The same, while the source is sending old commits.
const LONG_NAP: Duration = Duration::from_millis(20);
/// The longest wait, so that an interrupt is noticed.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// Frames taken before the writers are attended to.
const FRAMES_AT_ONCE: usize = 2048;
/// A read of this much may have found the window full.
const GUSH: usize = 32 * 1024;
/// libpq asks the socket for at least this much, so a smaller read has emptied it.
const FULL_READ: usize = 8 * 1024;

/// Why reading stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    /// The engine has no room.
    Unwanted,
    /// More is waiting.
    Plenty,
    /// So much came that the source has probably more queued, which was waiting for room in the socket.
    Gushing,
    /// Some frames came, and the socket is empty.
    Drained,
    /// The source is decoding a chunk in bulk.
    Decoding,
    Nothing,
}

pub struct Follower<'a, 'scope, 'env> {
    pub engine: &'a mut Engine,
    pub stream: Stream,
    pub scout: Scout<'scope, 'env>,
    pub catalog: LiveCatalog<'a>,
    pub hands: Hands<'scope, 'env>,
    pub helm: &'a mut Helm<'env>,
    pub inbox: &'a Inbox,
    /// The stream ends at a transaction boundary once this is raised.
    pub wind_down: &'a Interrupt,
    /// The bytes read since the socket was last found empty.
    pub since_drained: usize,
    /// Ends the surveyor.
    pub surveying: &'a Interrupt,
    pub interrupt: &'a Interrupt,
}

impl Follower<'_, '_, '_> {
    pub fn run(mut self) -> Result<Halt> {
        let started = Instant::now();
        loop {
            if self.interrupt.is_raised() {
                return Err(Error::interrupted());
            }
            if self.wind_down.is_raised() {
                self.engine.stop_at(Lsn::default());
            }
            let input = match self.scout.feed(self.engine, &mut self.catalog, FRAMES_AT_ONCE)? {
                Fed::No => self.read()?,
                Fed::Fully => Input::Plenty,
                Fed::Partly => Input::Decoding,
            };
            let now = started.elapsed();
            self.scout.consider(self.engine, now);
            while let Some(report) = self.inbox.take() {
                match report {
                    Report::Event(event) => {
                        if matches!(event, Event::Finished { .. }) {
                            self.helm.worked_at = now;
                        }
                        self.engine.handle(event, now)
                    }

                    Report::Restart => self.engine.stop_at(Lsn::default()),
                    Report::Broken(error) => return Err(error),
                }
            }
            self.helm.attend(self.engine, now)?;
            if self.helm.is_lingering && !self.surveying.is_raised() {
                self.surveying.raise();
                self.catalog.both.source.hang_up();
            }
            while let Some(action) = self.engine.poll(now) {
                match action {
                    Action::Run { writer, job } => {
                        if let Some(event) = self.hands.run(writer, job)? {
                            self.engine.handle(event, started.elapsed());
                        }
                    }
                    Action::RollBack { writer, serial } => self.hands.roll_back(writer, serial),
                    Action::Probe { serial, writer } => self.hands.probe(serial, writer),
                    Action::Staff(count) => self.hands.staff(count),
                    // The helper passes over most tables, and a `*` in `synchronous_standby_names` takes its word too.
                    Action::Confirm(position) => {
                        self.stream.confirm(Some(position).filter(|_| self.helm.lane == Lane::Main))?
                    }
                    Action::Pad(position) => server::pad(self.catalog.both.source, position)?,
                    Action::Stop(halt) => return self.catalog.error.map_or(Ok(halt), Err),
                }
            }
            self.wait(input, self.engine.deadline().saturating_sub(started.elapsed()))?;
        }
    }

    fn read(&mut self) -> Result<Input> {
        let (mut frames, mut since_fill) = (0, FULL_READ);
        let is_relieved = self.scout.is_ready();
        let input = loop {
            if !self.engine.wants_input() {
                break Input::Unwanted;
            }
            if frames == FRAMES_AT_ONCE || (is_relieved && self.engine.is_between_transactions()) {
                break Input::Plenty;
            }
            match self.stream.next()? {
                Some(frame) => {
                    (frames, since_fill) = (frames + 1, since_fill + frame.len());
                    self.since_drained += frame.len();
                    self.engine.receive(&frame, &mut self.catalog);
                }
                None if since_fill < FULL_READ => {
                    break match std::mem::take(&mut self.since_drained) {
                        0 => Input::Nothing,
                        1..GUSH => Input::Drained,
                        _ => Input::Gushing,
                    };
                }
                None => since_fill = self.stream.fill().map(|()| 0)?,
            }
        };
        // A source with a backlog is slower than we are, and has not run dry just because we caught up with it.
        if input == Input::Nothing
            || (matches!(input, Input::Drained | Input::Gushing) && !self.engine.is_behind())
        {
            self.engine.input_ran_dry();
        }
        Ok(input)
    }

    fn wait(&mut self, input: Input, until_deadline: Duration) -> Result<()> {
        let (longest, watches_source) = match input {
            _ if !self.engine.wants_input() => (LONGEST_WAIT, false),
            Input::Plenty | Input::Unwanted => return Ok(()),
            Input::Decoding => (4 * NAP, false),
            Input::Gushing => (NAP, true),
            Input::Drained if self.engine.is_behind() => (LONG_NAP, false),
            Input::Drained if self.engine.is_busy() => (NAP, false),
            Input::Drained | Input::Nothing => (LONGEST_WAIT, true),
        };
        let longest = if self.helm.is_holding { longest.min(NAP) } else { longest };
        let timeout = Timespec { tv_sec: 0, tv_nsec: longest.min(until_deadline).subsec_nanos().into() };
        let mut watched = [self.inbox.bell(), self.stream.socket()?]
            .map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN));
        match poll(&mut watched[..1 + usize::from(watches_source)], Some(&timeout)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(std::io::Error::from(error).into()),
        }
        if !watched[0].revents().is_empty() {
            self.inbox.silence_bell();
        }
        Ok(())
    }
}
