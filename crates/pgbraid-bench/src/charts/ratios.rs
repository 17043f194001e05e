//! A bar for each workload: the built-in subscriber's time over pgbraid's.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Area, Drawn, FAINT_INK, INK, Outcome, PALETTE, WIDTH, canvas, text};
use crate::contenders::Contender::{Builtin, Pgbraid};
use crate::statistics::ratios;

/// One or two workloads of each kind, whether or not pgbraid wins them.
const HEADLINE: [(&str, &str); 13] = [
    ("catch-up", "TPC-B backlog"),
    ("catch-up-slow-disk", "TPC-B backlog"),
    ("catch-up-far-source", "TPC-B backlog, distant source"),
    ("order-entry", "Order-entry backlog"),
    ("many-tables", "Backlog over 500 tables"),
    ("group-catch-up", "Active-active backlog"),
    ("group-catch-up-slow-disk", "Active-active backlog"),
    ("sync", "Synchronous commits"),
    ("sync-slow-disk", "Synchronous commits"),
    ("large-insert-64mb", "One large insert"),
    ("large-update-64mb", "One large update"),
    ("copy-10x100mb", "Initial copy of 10 large tables"),
    ("copy-empty-100", "Initial copy of 100 empty tables"),
];

const ROW: i32 = 28;
/// Where the bars start, and how far the longest reaches.
const LEFT: i32 = 340;
const RIGHT: i32 = WIDTH as i32 - 70;

struct Bar {
    label: String,
    ratio: f64,
    is_simulated: bool,
}

impl Bar {
    fn new(outcome: &Outcome, label: &str) -> Option<Self> {
        let simulation = outcome.simulation().map(|what| what.replace("disk", "slow disk"));
        Some(Self {
            ratio: ratios(&outcome.seconds(Builtin), &outcome.seconds(Pgbraid))?.median,
            is_simulated: simulation.is_some(),
            label: simulation.map_or(label.into(), |what| format!("{label} ({what})")),
        })
    }
}

pub fn headline(outcomes: &[Outcome], setting: &str) -> Drawn<Option<String>> {
    let bar = |&(name, label)| Bar::new(outcomes.iter().find(|outcome| outcome.name == name)?, label);
    chart(HEADLINE.iter().filter_map(bar).collect(), setting)
}

pub fn all(outcomes: &[Outcome], setting: &str) -> Drawn<Option<String>> {
    chart(outcomes.iter().filter_map(|outcome| Bar::new(outcome, &outcome.name)).collect(), setting)
}

fn chart(bars: Vec<Bar>, setting: &str) -> Drawn<Option<String>> {
    if bars.is_empty() {
        return Ok(None);
    }
    let heading = [
        "pgbraid's speed, as a multiple of the built-in subscriber's",
        "Bars that pass the line are faster. Orange bars are on a simulated disk or network.",
        setting,
    ];
    canvas((bars.len() as u32 + 1) * ROW as u32 + 12, heading, |area| plot(area, &bars))
}

fn plot(area: &Area<'_>, bars: &[Bar]) -> Drawn {
    let most = bars.iter().map(|bar| bar.ratio).fold(1.0, f64::max);
    let x = |ratio: f64| LEFT + (ratio / most * f64::from(RIGHT - LEFT)).round() as i32;
    let aligned = |side| Pos::new(side, VPos::Center);
    for (bar, row) in bars.iter().zip(0..) {
        let (y, colour) = (row * ROW + ROW / 2, PALETTE[usize::from(bar.is_simulated)]);
        area.draw(&Rectangle::new([(LEFT, y - 9), (x(bar.ratio), y + 9)], colour.filled()))?;
        area.draw_text(&bar.label, &text(13, &INK).pos(aligned(HPos::Right)), (LEFT - 10, y))?;
        let figure = format!("{:.2}x", bar.ratio);
        area.draw_text(&figure, &text(13, &INK).pos(aligned(HPos::Left)), (x(bar.ratio.max(1.0)) + 6, y))?;
    }
    let bottom = bars.len() as i32 * ROW + 4;
    area.draw(&PathElement::new([(x(1.0), 0), (x(1.0), bottom)], INK.stroke_width(2)))?;
    let caption = text(13, &FAINT_INK).pos(aligned(HPos::Center));
    area.draw_text("1x: the built-in subscriber", &caption, (x(1.0), bottom + 12))
}
