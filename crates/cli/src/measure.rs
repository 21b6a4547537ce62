//! What the commands that measure share: the options of a load, Ctrl-C, and the way from a file to a bench.

use crate::console::note;
use crate::data::Fitted;
use crate::open::{ModelArgs, Opened, ShapeArgs};
use anyhow::{Context, Result};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use std::path::Path;
use std::time::Duration;
use truexec_bench::{Bench, Inputs, Interrupt, Length, Options};
use truexec_build::parse_positive;
use truexec_report::{Arrivals, Transfers};

/// What a shell reports of a program that Ctrl-C ended.
const KILLED_BY_INTERRUPT: i32 = 130;

#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Load")]
pub struct LoadArgs {
    /// Measure for this long [default: until the median has settled]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    duration: Option<Duration>,
    /// Measure exactly this many requests
    #[arg(long, value_name = "N", value_parser = at_least_one(), conflicts_with = "duration")]
    iterations: Option<usize>,
    /// Warm up for this long [default: until the times level off]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    warm_up: Option<Duration>,
    /// Start each request only when the last has returned [default: two are in flight]
    #[arg(long, conflicts_with = "rate")]
    serial: bool,
    /// Let requests arrive at this rate, and count their wait
    #[arg(long, value_name = "PER_SECOND", value_parser = parse_positive)]
    rate: Option<f64>,
    /// Let them arrive at random, at --rate on average
    #[arg(long, requires = "rate")]
    poisson: bool,
    /// Leave the device idle for this long after each request
    #[arg(long, value_name = "SECONDS", value_parser = seconds, conflicts_with = "rate")]
    idle: Option<Duration>,
    /// Leave inputs and outputs on the GPU
    #[arg(long)]
    no_transfers: bool,
    /// Copy from ordinary host memory [default: pinned]
    #[arg(long, conflicts_with = "no_transfers")]
    pageable: bool,
    /// Launch the kernels one by one
    #[arg(long)]
    no_cuda_graph: bool,
    /// Clear the L2 cache before each request
    #[arg(long)]
    cold_cache: bool,
    /// Also time each kernel
    #[arg(long)]
    profile: bool,
    /// The seed of generated inputs and of random arrivals
    #[arg(long, default_value_t)]
    seed: u64,
}

/// How `bench` and `compare` run one model.
#[derive(Args, Clone, Debug, Default, PartialEq)]
pub struct RunArgs {
    /// The inputs, or a data set to replay [default: generated, and valid for the model]
    #[arg(long, value_name = "DATA")]
    pub inputs: Option<String>,
    #[command(flatten)]
    load: LoadArgs,
    /// Run this many execution contexts side by side [default: 1]
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    streams: Option<usize>,
}

/// A bench, and the data set that it replays.
pub struct Ready {
    pub bench: Bench,
    pub data: Option<Fitted>,
}

pub fn at_least_one() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(u32::MAX))
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.context("give a number of seconds, such as 2.5")
}

impl LoadArgs {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        (options.warm_up, options.profile, options.seed) = (self.warm_up, self.profile, self.seed);
        options.length = match (self.iterations, self.duration) {
            (Some(count), _) => Length::Iterations(count),
            (None, Some(time)) => Length::AtLeast(time, 1),
            (None, None) => Length::Settled,
        };
        let load = &mut options.load;
        load.arrivals = match self.rate {
            Some(per_second) if self.poisson => Arrivals::Poisson { per_second },
            Some(per_second) => Arrivals::Paced { per_second },
            None if self.serial => Arrivals::Serial,
            None => Arrivals::Pipelined,
        };
        load.transfers = match (self.no_transfers, self.pageable) {
            (true, _) => Transfers::None,
            (false, true) => Transfers::Pageable,
            (false, false) => Transfers::Pinned,
        };
        (load.cuda_graph, load.cold_cache) = (!self.no_cuda_graph, self.cold_cache);
        load.idle_ms = 1e3 * self.idle.unwrap_or_default().as_secs_f64();
        options
    }
}

impl RunArgs {
    pub fn options(&self) -> Options {
        let mut options = self.load.options();
        options.load.streams = self.streams.unwrap_or(1);
        options
    }

    /// Builds or loads the engine at `path`, and runs its first inference.
    pub fn open(&self, path: &Path, build: &ModelArgs) -> Result<Ready> {
        self.options().check()?;
        let mut opened = build.open(path, self.inputs.as_deref())?;
        let (mut inputs, data) = (sizes_to_run(&opened, &build.sizes)?, opened.data.take());
        inputs.seed = self.load.seed;
        let mut bench = prepare(path, opened, inputs)?;
        data.iter().try_for_each(|data| bench.replay(data.samples()?))?;
        Ok(Ready { bench, data })
    }
}

/// A model was just built for its sizes. An engine has a range, in which they pick a point.
pub fn sizes_to_run(opened: &Opened, sizes: &ShapeArgs) -> Result<Inputs> {
    let mut inputs = Inputs::default();
    if opened.load_ms.is_some() {
        let sizes = sizes.options()?;
        (inputs.shapes, inputs.dims) = (sizes.shapes, sizes.dims);
    }
    Ok(inputs)
}

/// A bench whose reports name the model and its cold start.
pub fn prepare(path: &Path, opened: Opened, mut inputs: Inputs) -> Result<Bench> {
    inputs.given = opened.inputs;
    let mut bench = Bench::new(&opened.engine, &inputs)?;
    let facts = bench.facts_mut();
    facts.model = file_name(path);
    (facts.cold_start.build_ms, facts.cold_start.load_ms) = (opened.build_ms, opened.load_ms);
    Ok(bench)
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// From now on the first Ctrl-C raises `interrupt`, and the second ends the program.
pub fn catch_ctrl_c(interrupt: &Interrupt) -> Result<()> {
    let interrupt = interrupt.clone();
    let handle = move || {
        if interrupt.is_raised() {
            std::process::exit(KILLED_BY_INTERRUPT);
        }
        interrupt.raise();
        note("stopping with what has been measured; press Ctrl-C again to quit at once");
    };
    ctrlc::set_handler(handle).context("cannot catch Ctrl-C")
}
