//! The `truexec` command.

/// A plan is many small allocations. With the system's allocator, large graphs miss the cache and build slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    truexec_cli::main(std::env::args_os().collect()).into()
}
