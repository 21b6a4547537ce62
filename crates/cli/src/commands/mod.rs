//! A file for each command, with its arguments and a `run` function.

pub mod build;
pub mod run;
