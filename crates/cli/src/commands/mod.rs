//! A file for each command, with its arguments and a `run` function.

pub mod bench;
pub mod build;
pub mod compare;
pub mod doctor;
pub mod explain;
pub mod extract;
pub mod generate;
pub mod inspect;
pub mod quantize;
pub mod rebatch;
pub mod run;
pub mod shell;
pub mod sweep;
pub mod verify;
