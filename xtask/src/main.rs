//! Development tasks: `cargo xtask --help` lists them.

mod bundle;
mod cargo;
mod demo;
mod dist;
mod fetch;
mod library;
mod process;
mod python;
mod semver;

use anyhow::Result;
use clap::Parser;
use process::{Run, root};
use python::Environment;
use std::path::PathBuf;

const SUITES: [&str; 6] = ["speed", "wide", "operators", "roofline", "traffic", "generation"];

/// Development tasks for truexec.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Check and measure MiniLM on the best device present
    Demo,
    /// Install what the tests need under target/, and run them
    Test {
        /// Run only the pytest suite, with these arguments
        #[arg(last = true)]
        pytest: Vec<String>,
    },
    /// Check formatting, lints, the API's documentation and Python's types
    Lint,
    /// Check the public crates against the last release, with cargo-semver-checks
    Semver,
    /// Build the binary's archive and the Python wheel under target/dist
    Dist {
        /// Cargo's profile
        #[arg(long, default_value = "release")]
        profile: String,
    },
    /// Generate the C API's header again
    Header,
    /// Build the wheel, install it in a clean environment, and test it there
    TestWheel,
    /// Download a model, and print its path
    Fetch {
        /// Which model
        model: fetch::Download,
    },
    /// Bundle the test suites for a GPU machine that has no Rust toolchain and no network
    GpuTests {
        /// Leave out MiniLM, which is most of the bundle
        #[arg(long)]
        without_minilm: bool,
        /// Add the Python package and the deployment examples
        #[arg(long)]
        with_package: bool,
    },
    /// Time networks and operators beside PyTorch (GPU) or ONNX Runtime (CPU), or against the roofline
    Benchmark {
        /// Which script of benchmarks/ to run
        #[arg(long, default_value = "speed", value_parser = SUITES)]
        suite: String,
        /// An interpreter that has benchmarks/requirements.txt [default: install them under target/]
        #[arg(long)]
        python: Option<PathBuf>,
        /// Arguments for that script
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo => demo::run(),
        Task::Test { pytest } => test(&pytest),
        Task::Dist { profile } => dist::build(&profile),
        Task::Header => library::write_header(),
        Task::TestWheel => dist::test_wheel(),
        Task::Semver => semver::check(),
        Task::Lint => lint(),
        Task::Fetch { model } => model.fetch().map(|path| println!("{}", path.display())),
        Task::GpuTests { without_minilm, with_package } => bundle::build(!without_minilm, with_package),
        Task::Benchmark { suite, python, arguments } => benchmark(&suite, python, &arguments),
    }
}

fn test(pytest_arguments: &[String]) -> Result<()> {
    let environment = Environment::for_tests()?;
    let mut pytest = environment.python()?;
    for (variable, download) in [
        ("TRUEXEC_TEST_MINILM", fetch::Download::Minilm),
        ("TRUEXEC_TEST_MINILM_QUANTIZED", fetch::Download::MinilmQuantized),
    ] {
        if let Some(path) = download.fetch_if_online()? {
            pytest.env(variable, path);
        }
    }
    if pytest_arguments.is_empty() {
        environment.activate(cargo::command(["test", "--workspace", "--no-fail-fast"]))?.run()?;
    }
    // Selecting the whole workspace unifies features as `cargo test` did, so nothing is built twice.
    let truexec = cargo::truexec(&["build", "--workspace", "--lib"])?;
    let prefix = dist::emptied("prefix")?;
    library::install(&truexec, &prefix)?;
    pytest.env("TRUEXEC_TEST_PREFIX", prefix);
    if library::has_triton_wheel() {
        pytest.env("TRUEXEC_TEST_TRITON", Environment::triton_server()?);
    }
    let whole_suite = ["--numprocesses", "auto"].into_iter().filter(|_| pytest_arguments.is_empty());
    pytest.env("TRUEXEC", truexec).args(["-m", "pytest"]).args(whole_suite).args(pytest_arguments).run()
}

fn lint() -> Result<()> {
    let environment = Environment::for_tests()?;
    cargo::command(["fmt", "--all", "--check"]).run()?;
    for tool in [&["ruff", "check"][..], &["ruff", "format", "--check"], &["mypy"]] {
        environment.python()?.arg("-m").args(tool).run()?;
    }
    library::check_header()?;
    cargo::command(["clippy", "--workspace", "--all-targets", "--", "--deny", "warnings"]).run()?;
    cargo::command(["doc", "--workspace", "--no-deps", "--lib"]).env("RUSTDOCFLAGS", "--deny warnings").run()
}

fn benchmark(suite: &str, python: Option<PathBuf>, arguments: &[String]) -> Result<()> {
    let mut python = match python {
        Some(interpreter) => std::process::Command::new(interpreter),
        None => Environment::for_benchmarks()?.python()?,
    };
    python.arg(root().join(format!("benchmarks/{suite}.py"))).arg(cargo::truexec(&["build", "--release"])?);
    python.args(arguments).run()
}
