//! Writes log lines, as text or JSON, without disturbing a progress bar.

use std::fmt;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::thread::Scope;

use indicatif::{MultiProgress, ProgressDrawTarget};
use serde_json::json;
use tracing::{Event, Level};
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{DefaultFields, FormatEvent, FormatFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::registry::Registry;

use super::hints;

static BARS: OnceLock<MultiProgress> = OnceLock::new();

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Only a daemon has a `format`, and only its lines have the time.
pub fn start(format: Option<LogFormat>) {
    if matches!(format, Some(LogFormat::Json)) {
        BARS.get_or_init(|| MultiProgress::with_draw_target(ProgressDrawTarget::hidden()));
    }
    tracing_subscriber::fmt()
        .with_max_level(Level::INFO)
        .with_writer(|| Stderr)
        .event_format(Entry(format))
        .init();
}

/// Starts a thread whose lines carry this thread's name.
pub fn spawn<'scope>(scope: &'scope Scope<'scope, '_>, work: impl FnOnce() + Send + 'scope) {
    let name = std::thread::current().name().unwrap_or("main").to_owned();
    std::thread::Builder::new()
        .name(name)
        .spawn_scoped(scope, work)
        .expect("the system has a thread to spare");
}

/// The progress bars. They are hidden unless standard error is a terminal.
pub(super) fn bars() -> &'static MultiProgress {
    BARS.get_or_init(MultiProgress::new)
}

struct Stderr;

impl Write for Stderr {
    /// A log that cannot be written must not stop replication.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        bars().suspend(|| io::stderr().write_all(line)).ok();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Entry(Option<LogFormat>);

impl FormatEvent<Registry, DefaultFields> for Entry {
    fn format_event(
        &self,
        context: &FmtContext<'_, Registry, DefaultFields>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let (mut time, mut message) = (String::new(), String::new());
        SystemTime.format_time(&mut Writer::new(&mut time))?;
        context.format_fields(Writer::new(&mut message), event)?;
        let (message, level, thread) =
            (hints::complete(&message), *event.metadata().level(), std::thread::current());
        match self.0 {
            Some(LogFormat::Json) => {
                let entry = json!({ "timestamp": time, "level": level.as_str(), "message": message, "threadName": thread.name() });
                return writeln!(line, "{entry}");
            }
            Some(LogFormat::Text) => write!(line, "{time} ")?,
            None => {}
        }
        // Only a group names its threads, after the node or link that each serves.
        if let Some(name) = thread.name().filter(|name| *name != "main") {
            write!(line, "[{name}] ")?;
        }
        match level {
            Level::ERROR => writeln!(line, "error: {message}"),
            Level::WARN => writeln!(line, "warning: {message}"),
            _ => writeln!(line, "{message}"),
        }
    }
}
