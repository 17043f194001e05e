//! Sustained throughput by writers: a line for each number of clients, and a panel for each disk.

use std::collections::{BTreeMap, BTreeSet};

use plotters::prelude::*;

use super::{Area, Drawn, GRID, INK, Outcome, PALETTE, canvas, text};
use crate::contenders::Contender::Builtin;
use crate::lap::Measure::{Clients, TransactionsPerSecond, Writers};
use crate::statistics::spread;

/// Medians in transactions a second.
struct Series {
    clients: u32,
    by_writers: BTreeMap<u32, f64>,
    builtin: Option<f64>,
}

impl Series {
    fn new(outcome: &Outcome) -> Option<Self> {
        let median = |rates: &[f64]| spread(rates).map(|spread| spread.median);
        let mut rates = BTreeMap::<u32, Vec<f64>>::new();
        for lap in &outcome.laps {
            if let Some(&writers) = lap.measures.get(&Writers) {
                rates.entry(writers as u32).or_default().extend(lap.measures.get(&TransactionsPerSecond));
            }
        }
        Some(Self {
            clients: *outcome.laps.first()?.measures.get(&Clients)? as u32,
            by_writers: rates.iter().filter_map(|(&count, rates)| Some((count, median(rates)?))).collect(),
            builtin: median(&outcome.values(Builtin, TransactionsPerSecond)),
        })
    }

    fn rates(&self) -> impl Iterator<Item = f64> {
        self.by_writers.values().copied().chain(self.builtin)
    }
}

pub fn chart(outcomes: &[Outcome], setting: &str) -> Drawn<Option<String>> {
    let panel = |(title, is_simulated)| {
        let own = outcomes.iter().filter(|outcome| outcome.simulation().is_some() == is_simulated);
        let series: Vec<_> = own.filter_map(Series::new).collect();
        (!series.is_empty()).then_some((title, series))
    };
    let panels: Vec<_> =
        [("Cached target", false), ("Simulated slow disk", true)].into_iter().filter_map(panel).collect();
    if panels.is_empty() {
        return Ok(None);
    }
    let all = || panels.iter().flat_map(|(_, series)| series);
    let top = 1.1 * all().flat_map(Series::rates).fold(1.0, f64::max);
    let clients: BTreeSet<_> = all().map(|series| series.clients).collect();
    let colours: BTreeMap<_, _> = clients.into_iter().zip(PALETTE.into_iter().cycle()).collect();
    let heading = [
        "Sustained TPC-B throughput, by writers and clients",
        "Transactions over the time until the target has caught up. Solid: pgbraid. Dashed: the built-in subscriber.",
        setting,
    ];
    canvas(400, heading, |area| {
        let (legend, rest) = area.split_vertically(24);
        for ((clients, colour), x) in colours.iter().zip((16..).step_by(130)) {
            legend.draw(&Rectangle::new([(x, 5), (x + 20, 13)], colour.filled()))?;
            legend.draw_text(&format!("{clients} clients"), &text(13, &INK), (x + 26, 4))?;
        }
        for (area, (title, series)) in rest.split_evenly((1, panels.len())).iter().zip(&panels) {
            plot(area, title, series, top, &colours)?;
        }
        Ok(())
    })
}

fn plot(area: &Area<'_>, title: &str, all: &[Series], top: f64, colours: &BTreeMap<u32, RGBColor>) -> Drawn {
    let counts: BTreeSet<_> = all.iter().flat_map(|series| series.by_writers.keys()).copied().collect();
    let end = counts.last().unwrap_or(&1) + 1;
    let mut chart = ChartBuilder::on(area)
        .caption(title, text(15, &INK))
        .margin(12)
        .x_label_area_size(42)
        .y_label_area_size(66)
        .build_cartesian_2d((0..end).with_key_points(counts.into_iter().collect()), 0.0..top)?;
    (chart.configure_mesh().x_desc("pgbraid's writers").y_desc("Transactions a second"))
        .y_labels(6)
        .y_label_formatter(&|rate| format!("{rate:.0}"))
        .label_style(text(12, &INK))
        .max_light_lines(0)
        .bold_line_style(GRID)
        .draw()?;
    for series in all {
        let (colour, points) = (colours[&series.clients], series.by_writers.clone());
        chart.draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(4))?;
        if let Some(rate) = series.builtin {
            let level = [(0, rate), (end, rate)];
            chart.draw_series(DashedLineSeries::new(level, 6, 5, colour.stroke_width(2)))?;
        }
    }
    Ok(())
}
