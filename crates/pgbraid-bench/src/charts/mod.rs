//! SVG charts. They are drawn from raw results alone, so runs can be combined and drawn again.

mod ratios;
mod sustained;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use pgbraid_sandbox::{Error, Result};
use plotters::coord::Shift;
use plotters::prelude::*;
use serde::Deserialize;

use crate::accounting::Machine;

const WIDTH: u32 = 880;
/// Colours that the colour-blind can tell apart.
const PALETTE: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(0, 158, 115)];
const INK: RGBColor = RGBColor(36, 41, 47);
const FAINT_INK: RGBColor = RGBColor(101, 109, 118);
const GRID: RGBColor = RGBColor(225, 228, 232);
/// The height of the three heading lines of [`canvas`].
const HEADING: u32 = 84;

type Outcome = crate::results::Outcome<String>;
type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn<T = ()> = std::result::Result<T, DrawingAreaErrorKind<std::io::Error>>;

/// As much of [`crate::results::Results`] as the charts need.
#[derive(Deserialize)]
struct Run {
    source: String,
    target: String,
    machine: Machine,
    scale: f64,
    workloads: Vec<Outcome>,
}

impl Outcome {
    /// What was simulated, in the words of its note, such as `simulated disk`.
    fn simulation(&self) -> Option<&str> {
        self.notes.iter().find(|note| note.starts_with("simulated "))?.split(':').next()
    }
}

/// Carries out `--chart`.
pub fn redraw(files: &[PathBuf], folder: &Path) -> Result {
    let problem = "nothing to draw: no workload has laps of both pgbraid and the built-in subscriber";
    if draw(files, folder)? == 0 { Err(Error(problem.into())) } else { Ok(()) }
}

/// Writes each chart that these results have figures for, and returns how many it wrote.
pub fn draw(files: &[PathBuf], folder: &Path) -> Result<usize> {
    let runs = files.iter().map(|file| read(file)).collect::<Result<Vec<_>>>()?;
    let (setting, outcomes) = (setting(&runs), combine(runs));
    let charts = [
        ("headline.svg", ratios::headline(&outcomes, &setting)),
        ("ratios.svg", ratios::all(&outcomes, &setting)),
        ("sustained.svg", sustained::chart(&outcomes, &setting)),
    ];
    let mut written = 0;
    for (name, chart) in charts {
        let Some(svg) = chart.map_err(|error| Error(format!("cannot draw {name}: {error}")))? else {
            continue;
        };
        let path = folder.join(name);
        let saved = fs::create_dir_all(folder).and_then(|()| fs::write(&path, svg));
        saved.map_err(|error| Error(format!("cannot write {}: {error}", path.display())))?;
        written += 1;
    }
    Ok(written)
}

fn read(file: &Path) -> Result<Run> {
    let text = fs::read(file).map_err(|error| Error(format!("cannot read {}: {error}", file.display())))?;
    serde_json::from_slice(&text)
        .map_err(|error| Error(format!("{} is not a results.json that --out wrote: {error}", file.display())))
}

/// Describes the versions and the hardware. If the runs differ in them, each is named.
fn setting(runs: &[Run]) -> String {
    let describe = |run: &Run| {
        let scale = if run.scale == 1.0 { String::new() } else { format!(", at scale {}", run.scale) };
        format!("PostgreSQL {} to {}, all on {}{scale}", run.source, run.target, run.machine.describe())
    };
    Vec::from_iter(runs.iter().map(describe).collect::<BTreeSet<_>>()).join("; ")
}

/// The last outcome of each workload that ran to its end.
fn combine(runs: Vec<Run>) -> Vec<Outcome> {
    let mut outcomes = Vec::<Outcome>::new();
    let all = runs.into_iter().flat_map(|run| run.workloads);
    for outcome in all.filter(|outcome| outcome.error.is_none() && !outcome.laps.is_empty()) {
        match outcomes.iter_mut().find(|earlier| earlier.name == outcome.name) {
            Some(earlier) => *earlier = outcome,
            None => outcomes.push(outcome),
        }
    }
    outcomes
}

/// A style whose letters are about this many pixels high.
fn text(pixels: u32, colour: &'static RGBColor) -> TextStyle<'static> {
    // The SVG backend divides sizes by this.
    ("sans-serif", f64::from(pixels) * 1.24).into_font().color(colour)
}

/// A white sheet with a title and two lines under it. `body` draws on the rest, which has this height.
fn canvas(height: u32, heading: [&str; 3], body: impl FnOnce(&Area<'_>) -> Drawn) -> Drawn<Option<String>> {
    let mut svg = String::new();
    {
        let sheet = SVGBackend::with_string(&mut svg, (WIDTH, HEADING + height)).into_drawing_area();
        sheet.fill(&WHITE)?;
        sheet.draw_text(heading[0], &text(19, &INK), (16, 14))?;
        sheet.draw_text(heading[1], &text(13, &FAINT_INK), (16, 42))?;
        sheet.draw_text(heading[2], &text(13, &FAINT_INK), (16, 60))?;
        body(&sheet.split_vertically(HEADING).1)?;
        sheet.present()?;
    }
    Ok(Some(svg))
}
