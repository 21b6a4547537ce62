//! Lines as trtexec prints them: a time stamp, a severity, and numbers like C's `%g`.

use crate::console;
use anyhow::Result;
use itertools::Itertools;
use std::fmt::Display;
use std::io::Write;
use truexec_report::printable;

fn stamped(severity: char, text: impl Display) -> String {
    let now = chrono::Local::now().format("%m/%d/%Y-%H:%M:%S").to_string();
    text.to_string().split('\n').map(|line| format!("[{now}] [{severity}] {}\n", printable(line))).join("")
}

/// Writes to standard output.
pub fn info(text: impl Display) -> Result<()> {
    console::print(stamped('I', text))
}

pub fn warn(text: impl Display) {
    complain('W', text);
}

pub fn error(text: impl Display) {
    complain('E', text);
}

fn complain(severity: char, text: impl Display) {
    console::clear_progress();
    // There is nowhere left to report a failure to.
    let _ = std::io::stderr().write_all(stamped(severity, text).as_bytes());
}

/// The line that opens or closes a run. It names this program, so that no log is taken for TensorRT's.
pub fn banner(state: &str, command: &str) -> Result<()> {
    console::print(format!(
        "&&&& {state} truexec.trtexec [truexec v{}] # {}",
        env!("CARGO_PKG_VERSION"),
        printable(command)
    ))
}

/// Six significant digits without trailing zeros. Never an exponent, which breaks a pattern like `[0-9.]+`.
pub fn general(value: f64) -> String {
    format!("{value:.5e}").parse().unwrap_or(value).to_string()
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_have_six_digits() {
        let shown = [0.0, 3.0, 1.2345678, 155_814.3, 1_234_567.0, 0.000012, -0.5].map(super::general);
        assert_eq!(shown, ["0", "3", "1.23457", "155814", "1234570", "0.000012", "-0.5"]);
    }
}
