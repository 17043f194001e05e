//! Writes log lines, as text or JSON, without disturbing a progress bar.

use std::fmt;
use std::io::{self, Write};
use std::sync::OnceLock;

use indicatif::{MultiProgress, ProgressDrawTarget};
use tracing::{Event, Level};
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{DefaultFields, FormatEvent, FormatFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::registry::Registry;

static BARS: OnceLock<MultiProgress> = OnceLock::new();

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Only a daemon has a `format`, and only its lines have the time.
pub fn start(format: Option<LogFormat>) {
    let builder = tracing_subscriber::fmt().with_max_level(Level::INFO).with_writer(|| Stderr);
    match format {
        None | Some(LogFormat::Text) => builder.event_format(Text { timed: format.is_some() }).init(),
        Some(LogFormat::Json) => {
            BARS.get_or_init(|| MultiProgress::with_draw_target(ProgressDrawTarget::hidden()));
            builder.json().flatten_event(true).with_target(false).with_thread_names(true).init();
        }
    }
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

struct Text {
    timed: bool,
}

impl FormatEvent<Registry, DefaultFields> for Text {
    fn format_event(
        &self,
        context: &FmtContext<'_, Registry, DefaultFields>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if self.timed {
            SystemTime.format_time(&mut line)?;
            line.write_char(' ')?;
        }
        // Only a group names its threads, after the node or link that each serves.
        if let Some(name) = std::thread::current().name().filter(|name| *name != "main") {
            write!(line, "[{name}] ")?;
        }
        line.write_str(match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        })?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
