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
                csv::number(point.tail_latency_ms),
            ]
        };
        let header =
            "batch,precision,streams,shape,compute_ms,latency_ms,samples_per_second,failure,tail_latency_ms";
        Sheet::new(header, self.points.iter().map(row))
    }
}

/// The best setting of each shape. Samples of different lengths are not the same work.
fn answer(sweep: &Sweep) -> Block {
    let tail = cell(sweep.latency_percentile, |percent| format!("p{percent} "));
    let limit = cell(sweep.latency_limit_ms, |ms| format!(" within {}", milliseconds(ms)));
    let answer = |shape: &str| {
        let best = sweep
            .best_by_shape
            .iter()
            .filter_map(|&at| sweep.points.get(at))
            .find(|point| point.setting.shape == shape);
        let Some((point, rate)) = best.and_then(|point| Some((point, point.samples_per_second?))) else {
            let place = cell(Some(shape).filter(|shape| !shape.is_empty()), |shape| format!(" at {shape}"));
            return ("No setting".into(), format!("ran{limit}{place}"));
        };
        let latency = cell(point.tail_latency_ms.or(point.latency_ms), |ms| {
            format!(", with a {tail}latency of {}", milliseconds(ms))
        });
        (
            format!("{} samples/s", figure(rate)),
            format!("is the best{limit}: batch {}, {}{latency}", point.batch, point.setting),
        )
    };
    Block::Answer(sweep.shapes().map(answer).collect())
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
            sweep.best_by_shape.contains(&position).then(|| "best".into()),
            point.failure.clone(),
        ];
        [
            point.setting.to_string(),
            point.batch.to_string(),
            cell(point.compute_ms, figure),
            cell(point.latency_ms, figure),
            cell(point.tail_latency_ms, figure),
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
        Number("at the percentile"),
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
