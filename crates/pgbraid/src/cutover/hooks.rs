//! Runs the user's commands around the pause in writes, such as those that pause and resume a connection pooler.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::pg::{Kind, Result, wait};

const POLL: Duration = Duration::from_millis(1);

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Shell commands")]
pub struct Hooks {
    /// Run this command just before writes are stopped, for example to pause a pooler. If the command fails,
    /// the cutover fails
    #[arg(long, value_name = "COMMAND")]
    before_stop: Option<String>,
    /// Run this command after writes have stopped. If the command fails, the cutover fails
    #[arg(long, value_name = "COMMAND")]
    on_stop: Option<String>,
    /// Run this command after the target has taken over
    #[arg(long, value_name = "COMMAND")]
    on_takeover: Option<String>,
    /// Run this command after a failure or --abort, when the source accepts writes again
    #[arg(long, value_name = "COMMAND")]
    on_failure: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Moment {
    BeforeStop,
    Stop,
    Takeover,
    Failure,
}

impl Hooks {
    /// Runs the command for this moment, if there is one. It is killed when `interrupt` is raised.
    pub fn run(&self, moment: Moment, interrupt: &Interrupt) -> Result<()> {
        let (flag, text) = match moment {
            Moment::BeforeStop => ("--before-stop", &self.before_stop),
            Moment::Stop => ("--on-stop", &self.on_stop),
            Moment::Takeover => ("--on-takeover", &self.on_takeover),
            Moment::Failure => ("--on-failure", &self.on_failure),
        };
        let Some(text) = text else { return Ok(()) };
        let mut command = Command::new("/bin/sh");
        let mut child = command
            .args(["-c", text])
            .stdin(Stdio::null())
            .stdout(std::io::stderr())
            .process_group(0)
            .spawn()?;
        // The text is not quoted in errors, since it may hold a password.
        match wait::until(interrupt, wait::growing(POLL), || Ok(child.try_wait()?)) {
            Ok(status) if status.success() => Ok(()),
            Ok(status) => Err(Kind::Refused
                .because(Problem::new(format!("the command of {flag} has failed, with {status}")))),
            Err(error) => {
                kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
                child.wait()?;
                Err(error.map(|problem| {
                    problem.detail(format!(
                        "It was waiting for the command of {flag}, and has killed that command."
                    ))
                }))
            }
        }
    }
}
