//! Statistics for timings, which are neither independent nor normal: one iteration resembles the last,
//! and a rare one takes fifty times as long.
//!
//! Everything here rests on order statistics, takes its samples in the order measured, and returns
//! `None` where the samples cannot support an answer. Nothing here reads a clock.
//!
//! ```
//! use truexec_stats::Series;
//!
//! let mut times = vec![2.0; 1000];
//! (times[300], times[700]) = (70.0, 70.0);
//! let series = Series::new(&times).expect("there are samples");
//! assert_eq!((series.median(), series.percentile(0.99), series.max()), (2.0, Some(2.0), 70.0));
//! assert_eq!(series.outliers(), [300, 700]);
//!
//! let short = Series::new(&times[..50]).expect("there are samples");
//! assert_eq!(short.percentile(0.99), None);
//! ```

mod compare;
mod fit;
mod runs;
mod series;
mod shape;
mod stopping;

pub use compare::{Ratio, Verdict};
pub use fit::Line;
pub use runs::Level;
pub use series::{Interval, Series, median, samples_needed};
pub use shape::{Drift, Modes, period};
pub use stopping::{Progress, StoppingRule, warm_up_length};
