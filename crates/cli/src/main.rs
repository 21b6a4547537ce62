//! The truexec command.

fn main() {}
