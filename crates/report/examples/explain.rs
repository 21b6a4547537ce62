//! Prints what saved runs show: `cargo run -p truexec-report --example explain -- report.json`.

use anyhow::Result;
use truexec_report::{Render, Saved};

fn main() -> Result<()> {
    for path in std::env::args_os().skip(1) {
        match Saved::read(path.as_ref())? {
            Saved::Run(report) => print!("{}", report.text()),
            Saved::Sweep(sweep) => print!("{}", sweep.text()),
            _ => println!("{} holds something newer than this example.", path.display()),
        }
    }
    Ok(())
}
