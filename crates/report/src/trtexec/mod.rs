//! Reads what trtexec wrote, from 7.x to 11.x: its logs and its `--export...` files.
//!
//! A run becomes an ordinary [`Report`](crate::Report), which holds what the files say and leaves the
//! rest unknown.

mod command;
mod exports;
mod join;
mod layers;
mod log;
mod messages;
mod run;

pub(crate) use exports::Export;
pub(crate) use join::{Content, Piece, join};
pub(crate) use log::read as read_log;
