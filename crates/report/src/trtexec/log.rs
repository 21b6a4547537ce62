//! Cuts a log into runs, in one pass that keeps no text.
//!
//! A run ends at its closing banner. Where the banners are lost, it ends at the first message that could
//! not follow its summary.

use std::io::BufRead;

use anyhow::Result;

use super::join::LoggedRun;
use super::layers;
use super::messages::{self, Message, Topic};
use super::run::Run;
use crate::text;

/// Each run of the log, or the reason why it has no times.
pub(crate) fn read(source: impl BufRead) -> Result<Vec<Result<LoggedRun, String>>> {
    let mut log = Log::default();
    text::for_each_line(source, |line| log.read_line(line))?;
    log.end_run();
    Ok(log.finished)
}

#[derive(Default)]
struct Log {
    run: Run,
    finished: Vec<Result<LoggedRun, String>>,
    /// What the next line may continue.
    open: Option<Topic>,
}

impl Log {
    fn read_line(&mut self, line: &str) {
        if self.open.is_none() && !messages::may_be_in(line) {
            return;
        }
        for entry in messages::entries(line) {
            match messages::recognize(entry) {
                Some(message) => self.read_message(&message),
                None => self.read_continuation(entry),
            }
        }
    }

    fn read_message(&mut self, message: &Message) {
        if self.run.is_over_before(message) {
            self.end_run();
        }
        self.run.read(message);
        self.open = match message.topic {
            Topic::Figures(_) | Topic::Profile => Some(message.topic),
            Topic::Typed if message.rest.ends_with('\\') => Some(Topic::Typed),
            _ => None,
        };
        if matches!(message.topic, Topic::Ended | Topic::Failed) {
            self.end_run();
        }
    }

    fn read_continuation(&mut self, entry: &str) {
        let tagged = messages::after_severity(entry);
        match (self.open, tagged) {
            (Some(Topic::Profile), _) => match layers::from_profile_row(tagged.unwrap_or(entry)) {
                Some((name, _)) if name == "Total" => self.open = None,
                Some(layer) => self.run.add_layer_time(layer),
                None => {}
            },
            // A terminal or a mail program wrapped the line.
            (Some(Topic::Figures(stage)), None) => self.run.add_figures(stage, entry),
            (Some(Topic::Typed), None) => {
                self.run.setup.read_command(entry);
                self.open = entry.trim_end().ends_with('\\').then_some(Topic::Typed);
            }
            _ => self.open = None,
        }
    }

    fn end_run(&mut self) {
        self.finished.extend(std::mem::take(&mut self.run).finish());
    }
}
