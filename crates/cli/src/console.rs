//! Results go to standard output; progress, notes and errors to standard error.
//!
//! A closed pipe is no error: the command still finishes its files and gives its own status.

use crate::flags::Flags;
use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use std::fmt::{self, Display};
use std::io::{ErrorKind, IsTerminal, Write, stderr, stdout};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use truexec_engine::Progress;
use truexec_error::{Message, spell};

/// How many nodes a line names before it only counts them.
pub const MAX_NAMED: usize = 3;
/// A log gets a line of progress this often, and none from a quick command.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

enum Shown {
    Bar(ProgressBar),
    LoggedAt(Instant),
}

static PROGRESS: Mutex<Option<Shown>> = Mutex::new(None);

fn progress() -> MutexGuard<'static, Option<Shown>> {
    PROGRESS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An error in the way that the command was called, which ends it with status 2.
#[derive(Debug)]
pub struct WrongUsage(pub String);

impl Display for WrongUsage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for WrongUsage {}

impl WrongUsage {
    /// A library's refusal of the arguments as such, before anything was read.
    pub fn of(error: anyhow::Error) -> Self {
        Self(spell(&error, &Flags))
    }
}

/// Writes lines that hold names from a file, which must not steer the terminal.
pub fn print_lines(lines: impl IntoIterator<Item: AsRef<str>>) -> Result<()> {
    print(
        lines.into_iter().map(|line| truexec_report::printable(line.as_ref())).collect::<Vec<_>>().join("\n"),
    )
}

/// Writes a result, and ends its last line.
pub fn print(text: impl Display) -> Result<()> {
    clear_progress();
    match writeln!(stdout().lock(), "{}", text.to_string().trim_end_matches('\n')) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Tells the user something that is not the result.
pub fn note(text: impl Display) {
    say(format_args!("note: {text}"));
}

/// A library's note, with the command's flags in its remedy.
pub fn relay(message: &Message) {
    note(message.spell(&Flags));
}

/// Shows an error, and returns its exit status.
pub fn report(error: &anyhow::Error) -> u8 {
    say(format_args!("error: {}", spell(error, &Flags)));
    if error.is::<WrongUsage>() { 2 } else { 1 }
}

fn say(text: impl Display) {
    clear_progress();
    // Names come from files, and must not steer the terminal.
    let text: Vec<_> =
        text.to_string().lines().map(|line| truexec_report::printable(line).to_string()).collect();
    // There is nowhere left to report a failure to.
    let _ = writeln!(stderr().lock(), "{}", text.join("\n  "));
}

/// Shows how far a build has come: as a spinner on a terminal, and otherwise as a line now and then.
pub fn show_progress(Progress { stage, done, total, .. }: Progress) {
    let text = if total == 0 { stage.to_owned() } else { format!("{stage} {done}/{total}") };
    let start = || match stderr().is_terminal() {
        true => {
            let style =
                ProgressStyle::with_template("{spinner} {msg} ({elapsed})").expect("the template is valid");
            let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr()).with_style(style);
            bar.enable_steady_tick(Duration::from_millis(100));
            Shown::Bar(bar)
        }
        false => Shown::LoggedAt(Instant::now()),
    };
    match progress().get_or_insert_with(start) {
        Shown::Bar(bar) => bar.set_message(text),
        Shown::LoggedAt(last) if last.elapsed() >= LOG_INTERVAL => {
            *last = Instant::now();
            let _ = writeln!(stderr().lock(), "{text}");
        }
        Shown::LoggedAt(_) => {}
    }
}

/// Takes the spinner away.
pub fn clear_progress() {
    if let Some(Shown::Bar(bar)) = progress().take() {
        bar.finish_and_clear();
    }
}
