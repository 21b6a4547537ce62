//! `truexec completions` and `truexec man-pages`: what a shell and `man` need to know of the commands.

use crate::console::print;
use crate::{Command, Status};
use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use std::path::Path;

pub fn completions(shell: Shell) -> Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "truexec", &mut script);
    print(String::from_utf8(script)?).map(|()| Status::Done)
}

pub fn man_pages(folder: &Path) -> Result<Status> {
    let command = Command::command().disable_help_subcommand(true);
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command, folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(Status::Done)
}
