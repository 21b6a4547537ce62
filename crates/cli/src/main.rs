//! The `truexec` command.

fn main() -> std::process::ExitCode {
    truexec_cli::main(std::env::args_os().collect()).into()
}
