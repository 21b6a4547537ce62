//! Summarizes timings that come on standard input in the order measured.
//!
//!     cargo run -p truexec-stats --example summarize < times.txt

use std::error::Error;
use truexec_stats::Series;

fn main() -> Result<(), Box<dyn Error>> {
    let text = std::io::read_to_string(std::io::stdin())?;
    let times: Vec<f64> = text.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    let series = Series::new(&times).ok_or("there are no timings")?;
    println!("median {}, greatest {}, {} outliers", series.median(), series.max(), series.outliers().len());
    match series.percentile(0.99) {
        Some(tail) => println!("99th percentile {tail}"),
        None => println!("{} timings are too few for a 99th percentile", times.len()),
    }
    Ok(())
}
