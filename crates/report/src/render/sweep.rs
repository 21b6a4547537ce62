//! A sweep, laid out: the best setting, whether the device is full, the curves and every point.

use super::chart::{Axis, Chart, Mark, Plot};
use super::csv::{self, Sheet};
use super::document::Column::{Number, Text};
use super::document::{Block, Document, Layout, Table, cell, line};
use crate::sweep::{Curve, Point, Sweep};
use crate::words::{figure, milliseconds};

impl Layout for Sweep {
    fn document(&self) -> Document {
        let device = self.points.iter().find_map(|point| Some(point.report.as_ref()?.device.name.clone()));
        let title = line([Some(format!("Sweep of {}", self.model)), device], " on ").unwrap_or_default();
        let mut blocks = vec![answer(self), Block::Findings(self.findings.clone())];
        blocks.extend(figures(self));
        blocks.push(Block::Facts(self.notes.iter().map(|note| ("Note", note.clone())).collect()));
        Document { title, blocks }
    }

    fn sheet(&self) -> Sheet {
        let row = |point: &Point| {
            [
                csv::number(Some(point.batch)),
                csv::number(point.setting.precision),
                csv::number(Some(point.setting.streams)),
                csv::text(&point.setting.shape),
                csv::number(point.compute_ms),
                csv::number(point.latency_ms),
                csv::number(point.samples_per_second),
                csv::text(point.failure.as_deref().unwrap_or_default()),
            ]
        };
        let header = "batch,precision,streams,shape,compute_ms,latency_ms,samples_per_second,failure";
        Sheet::new(header, self.points.iter().map(row))
    }
}

fn answer(sweep: &Sweep) -> Block {
    let limit = cell(sweep.latency_limit_ms, |ms| format!(" within {}", milliseconds(ms)));
    let best = sweep.best.and_then(|position| sweep.points.get(position));
    let answer = match best.and_then(|point| Some((point, point.samples_per_second?))) {
        Some((point, rate)) => (
            format!("{} samples/s", figure(rate)),
            format!(
                "is the best{limit}: batch {}, {}{}",
                point.batch,
                point.setting,
                cell(point.latency_ms, |ms| format!(", with a latency of {}", milliseconds(ms)))
            ),
        ),
        None => ("No setting".into(), format!("ran{limit}")),
    };
    Block::Answer(vec![answer])
}

/// The charts and tables.
pub(super) fn figures(sweep: &Sweep) -> Vec<Block> {
    let mut blocks = Vec::new();
    if !sweep.curves.is_empty() {
        blocks.push(chart(sweep, "Throughput", "samples/s", |point| point.samples_per_second));
        blocks.push(chart(sweep, "Latency", "ms", |point| point.latency_ms));
    }
    let point_row = |(position, point): (usize, &Point)| {
        let is_knee = |curve: &Curve| curve.setting == point.setting && curve.knee == Some(point.batch);
        let marks = [
            sweep.curves.iter().any(is_knee).then(|| "knee".into()),
            (sweep.best == Some(position)).then(|| "best".into()),
            point.failure.clone(),
        ];
        [
            point.setting.to_string(),
            point.batch.to_string(),
            cell(point.compute_ms, figure),
            cell(point.latency_ms, figure),
            cell(point.samples_per_second, figure),
            cell(point.samples_per_second, |rate| figure(rate / point.batch as f64)),
            line(marks, ", ").unwrap_or_default(),
        ]
    };
    let columns = [
        Text("setting"),
        Number("batch"),
        Number("compute ms"),
        Number("latency ms"),
        Number("samples/s"),
        Number("batches/s"),
        Text(""),
    ];
    blocks.push(Block::Table(Table::new(columns, sweep.points.iter().enumerate().map(point_row))));
    blocks
}

fn chart(sweep: &Sweep, title: &'static str, unit: &'static str, value: fn(&Point) -> Option<f64>) -> Block {
    let plot = |setting| {
        let points =
            sweep.measured(setting).into_iter().filter_map(|point| Some((point.batch as f64, value(point)?)));
        Plot { points: points.collect(), name: setting.to_string(), mark: Mark::Curve }
    };
    Block::from(Chart {
        title,
        x: Axis::of_sizes("batch", sweep.points.iter().map(|point| point.batch)),
        y: Axis::linear(unit, sweep.points.iter().filter_map(value).chain([0.0])),
        series: sweep.settings().map(plot).collect(),
        overlay: None,
    })
}
