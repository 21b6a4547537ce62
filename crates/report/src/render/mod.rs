//! Results for people and for other programs: the terminal, HTML, CSV, JSON and Perfetto.
//!
//! A result lays itself out once, as a document, which the terminal and the page both show. Each format
//! escapes at its own edge, so a name from a model is text wherever it ends up.

mod chart;
mod comparison;
mod csv;
mod document;
mod html;
mod kernels;
mod run;
mod run_charts;
mod sweep;
mod terminal;
mod trace;

use serde::Serialize;

use crate::{Comparison, Explanation, Report, Sweep};
use document::Layout;

/// A result that can be shown. It is implemented here only; [`to_json`](crate::to_json) writes any of them.
#[allow(private_bounds, reason = "the private supertrait seals the trait")]
pub trait Render: Serialize + Layout {
    /// A summary for a terminal, which leads with the answer.
    fn text(&self) -> String {
        terminal::render(&self.document())
    }

    /// One page with charts, which loads nothing and runs no script.
    fn html(&self) -> String {
        html::render(&self.document())
    }

    /// The data as a table: a run's samples, a sweep's points, a comparison's changes, or findings.
    fn csv(&self) -> String {
        self.sheet().finish()
    }
}

impl Render for Report {}
impl Render for Sweep {}
impl Render for Comparison {}
impl Render for Explanation {}
