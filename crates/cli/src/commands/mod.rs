//! A file for each command, with its arguments and a `run` function.

pub mod bench;
pub mod build;
pub mod compare;
pub mod doctor;
pub mod explain;
pub mod run;
pub mod sweep;
