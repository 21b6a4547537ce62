//! Charts as inline SVG. Their size is bounded by their pixels and not by the number of samples, and no
//! sample is dropped that would have been seen.

use itertools::Itertools;

use super::html::escape;
use crate::words::grouped;

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 230.0;
const SIDE: f64 = 84.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 40.0;
const COLOURS: usize = 6;

pub(super) struct Chart {
    pub(super) title: &'static str,
    pub(super) x: Axis,
    pub(super) y: Axis,
    pub(super) series: Vec<Plot>,
    /// A plot against an axis of its own, on the right.
    pub(super) overlay: Option<(Axis, Plot)>,
}

pub(super) struct Plot {
    pub(super) name: String,
    pub(super) mark: Mark,
    pub(super) points: Vec<(f64, f64)>,
}

#[derive(Clone, Copy)]
pub(super) enum Mark {
    Dots,
    Line,
    /// A line with a dot on each point.
    Curve,
    /// Bars of this width, each from its point's `x` on.
    Bars(f64),
}

pub(super) struct Axis {
    label: &'static str,
    range: (f64, f64),
    ticks: Vec<(f64, String)>,
    logarithmic: bool,
}

impl Axis {
    /// An axis that holds all `values`, with ticks at round numbers.
    pub(super) fn linear(label: &'static str, values: impl IntoIterator<Item = f64>) -> Self {
        let (low, high) = values.into_iter().minmax().into_option().unwrap_or((0.0, 1.0));
        let span = (high - low).max(1e-3 * high.abs()).max(1e-6);
        let magnitude = 10f64.powf((span / 6.0).log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * magnitude);
        let step = steps.find(|step| span / step <= 6.0).unwrap_or(10.0 * magnitude);
        let (first, decimals) = ((low / step).floor(), (-step.log10().floor()).max(0.0) as usize);
        let count = ((high / step).ceil() - first).clamp(1.0, 8.0);
        let tick = |position: usize| {
            let value = (first + position as f64) * step;
            (value, if decimals == 0 { grouped(value as u64) } else { format!("{value:.decimals$}") })
        };
        let ticks = (0..=count as usize).map(tick).collect();
        Self { label, range: (first * step, (first + count) * step), ticks, logarithmic: false }
    }

    /// A logarithmic axis with a tick at each of the `sizes`.
    pub(super) fn of_sizes(label: &'static str, sizes: impl IntoIterator<Item = usize>) -> Self {
        let ticks =
            sizes.into_iter().sorted().dedup().map(|size| (size as f64, size.to_string())).collect_vec();
        let (low, high) = ticks.iter().map(|tick| tick.0).minmax().into_option().unwrap_or((1.0, 1.0));
        Self { label, range: (low / 1.1, high * 1.1), ticks, logarithmic: true }
    }

    fn fraction(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.logarithmic { value.ln() } else { value };
        (scale(value) - scale(self.range.0)) / (scale(self.range.1) - scale(self.range.0))
    }

    fn across(&self, value: f64) -> f64 {
        SIDE + self.fraction(value) * (WIDTH - 2.0 * SIDE)
    }

    fn up(&self, value: f64) -> f64 {
        BOTTOM - self.fraction(value) * (BOTTOM - TOP)
    }

    /// The ticks and the label of an upright axis, on the left or the right.
    fn upright(&self, on_left: bool) -> String {
        let (x, anchor, label_x) =
            if on_left { (SIDE - 6.0, "end", 12.0) } else { (WIDTH - SIDE + 6.0, "start", WIDTH - 6.0) };
        let mut ticks = self.ticks.iter().map(|(value, text)| {
            format!(r#"<text x="{x}" y="{:.0}" text-anchor="{anchor}">{text}</text>"#, self.up(*value) + 4.0)
        });
        let (middle, label) = ((TOP + BOTTOM) / 2.0, self.label);
        ticks.join("")
            + &format!(
                r#"<text transform="translate({label_x} {middle}) rotate(-90)" text-anchor="middle">{label}</text>"#
            )
    }
}

impl Chart {
    pub(super) fn figure(&self) -> String {
        let overlay = self.overlay.iter().map(|(axis, plot)| (axis, plot));
        let plots = self.series.iter().map(|plot| (&self.y, plot)).chain(overlay).zip((0..COLOURS).cycle());
        let (mut legend, mut marks) = (String::new(), String::new());
        for ((y, plot), colour) in plots {
            legend += &format!(r#" <span class="s{colour}">● {}</span>"#, escape(&plot.name));
            marks += &format!("<g class=\"s{colour}\">{}</g>\n", plot.draw(&self.x, y));
        }
        let (title, frame) = (self.title, self.frame());
        format!(
            "<figure><figcaption>{title}{legend}</figcaption>\n\
             <svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"{title}\">{frame}\n{marks}</svg></figure>"
        )
    }

    fn frame(&self) -> String {
        let centred = |x: f64, y: f64, text: &str| {
            format!(r#"<text x="{x:.0}" y="{y}" text-anchor="middle">{text}</text>"#)
        };
        let rules = self
            .y
            .ticks
            .iter()
            .map(|(value, _)| format!("M{SIDE} {:.0}H{}", self.y.up(*value), WIDTH - SIDE));
        let mut frame = format!(r#"<path class="grid" d="{}"/>"#, rules.format(""));
        frame.extend(
            self.x.ticks.iter().map(|(value, text)| centred(self.x.across(*value), BOTTOM + 17.0, text)),
        );
        frame.extend([centred(WIDTH / 2.0, HEIGHT - 5.0, self.x.label), self.y.upright(true)]);
        frame.extend(self.overlay.iter().map(|(axis, _)| axis.upright(false)));
        frame
    }
}

impl Plot {
    fn draw(&self, x: &Axis, y: &Axis) -> String {
        let pixels =
            self.points.iter().map(|point| (x.across(point.0).round() as i32, y.up(point.1).round() as i32));
        let line = || {
            let corners = pixels.clone().dedup().map(|(x, y)| format!("{x},{y}")).join(" ");
            format!(r#"<polyline class="line" points="{corners}"/>"#)
        };
        match self.mark {
            Mark::Dots => {
                let dots = pixels.clone().unique().map(|(x, y)| format!("M{x} {y}h0")).join("");
                format!(r#"<path class="dots" d="{dots}"/>"#)
            }
            Mark::Line => line(),
            Mark::Curve => {
                line()
                    + &pixels.clone().map(|(x, y)| format!(r#"<circle cx="{x}" cy="{y}" r="4"/>"#)).join("")
            }
            Mark::Bars(width) => (self.points.iter().filter(|(_, height)| *height > 0.0))
                .map(|&(start, height)| {
                    // A lone sample must still be seen beside a bar of thousands.
                    let (left, top) = (x.across(start), y.up(height).min(BOTTOM - 2.0));
                    let (width, height) = ((x.across(start + width) - left - 1.0).max(1.0), BOTTOM - top);
                    format!(r#"<rect x="{left:.1}" y="{top:.1}" width="{width:.1}" height="{height:.1}"/>"#)
                })
                .collect(),
        }
    }
}
