//! The pictures of a run's samples: when each came, and how they are distributed.

use itertools::Itertools;
use truexec_stats::Series;

use super::chart::{Axis, Chart, Mark, Plot};
use super::document::Block;
use crate::report::Report;
use crate::words::{digits, grouped};

/// Every compute time in order, under the GPU's clock.
pub(super) fn timeline(report: &Report) -> Option<Block> {
    let (times, starts) = (&report.samples.compute_ms, &report.samples.start_ms);
    let moment = |position: usize| starts.get(position).map_or(position as f64, |start_ms| start_ms / 1e3);
    let points: Vec<_> = times.iter().enumerate().map(|(position, &ms)| (moment(position), ms)).collect();
    let end = points.last()?.0;

    let readings = report.telemetry.iter().flat_map(|telemetry| telemetry.measured());
    let clocks = readings.filter_map(|reading| Some((reading.at_ms / 1e3, reading.clock_mhz?)));
    let clocks: Vec<_> = clocks.filter(|&(second, _)| !starts.is_empty() && second <= end).collect();
    let overlay = clocks.first().map(|&(_, first)| {
        // Some room around a steady clock, or its smallest step would fill the chart.
        let axis = Axis::linear("MHz", clocks.iter().map(|clock| clock.1).chain([0.75 * first]));
        (axis, Plot { name: "GPU clock".into(), mark: Mark::Line, points: clocks.clone() })
    });
    // The clock gets a band of its own above the slowest sample.
    let (low, high) = times.iter().copied().minmax().into_option()?;
    let headroom = if overlay.is_some() { 0.3 * (high - low) } else { 0.0 };
    Some(Block::from(Chart {
        title: "Timeline",
        x: Axis::linear(if starts.is_empty() { "position in the run" } else { "seconds" }, [0.0, end]),
        y: Axis::linear("ms", [low, high + headroom]),
        series: vec![Plot { name: "compute time".into(), mark: Mark::Dots, points }],
        overlay,
    }))
}

/// The histogram of the compute times, once for the terminal and once for the page.
pub(super) fn distribution(report: &Report) -> Vec<Block> {
    let times = &report.samples.compute_ms;
    let Some(series) = Series::new(times).filter(|_| times.len() >= 10 && report.samples.are_requests())
    else {
        return Vec::new();
    };
    // One stray sample would squeeze all the others into the first bin.
    let (low, tail) = (series.min(), series.quantile(0.995));
    let high = series.max().min(tail + 0.25 * (tail - low)).max(1.001 * low);
    let beyond = match series.positions_above(high).len() {
        0 => String::new(),
        slower => format!(", and {} slower", grouped(slower as u64)),
    };

    const BINS: usize = 80;
    let width = (high - low) / BINS as f64;
    let counts = series.histogram(low, high, BINS).into_iter().enumerate();
    let points: Vec<_> = counts.map(|(bin, count)| (low + bin as f64 * width, count as f64)).collect();
    let chart = Chart {
        title: "Distribution",
        x: Axis::linear("ms", [low, high]),
        y: Axis::linear("iterations", points.iter().map(|point| point.1).chain([0.0, 5.0])),
        series: vec![Plot { name: format!("compute time{beyond}"), mark: Mark::Bars(width), points }],
        overlay: None,
    };
    let (left, right) = (digits(low, 4), format!("{} ms{beyond}", digits(high, 4)));
    vec![Block::Sparkline { counts: series.histogram(low, high, 48), left, right }, Block::from(chart)]
}
