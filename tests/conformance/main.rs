//! ONNX's own operator cases, in one process, on the device that `TRUEXEC_TEST_DEVICE` names.
//!
//! Every case must be right, except that those in `refused.txt` must be refused.

mod live;
mod mutants;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use libtest_mimic::{Arguments, Trial};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use truexec_engine::{BuildOptions, DType, Device, Engine, Model, Tensor};
use truexec_tensor::read_npz;

const WRITE_CASES: &str = include_str!("cases.py");
const REFUSED: &str = include_str!("refused.txt");
/// The release of the onnx package that `refused.txt` is for, and how many cases it has.
const RELEASE: (&str, usize) = ("1.24.0", 1833);
/// The cases whose expected outputs were wrong until that release.
const CORRECTED: [&str; 3] = [
    "maxunpool_export_with_output_shape",
    "resize_downsample_scales_cubic_align_corners",
    "resize_downsample_scales_linear_align_corners",
];
/// With another release, this many cases must be there, and this share of them must not be refused.
const MIN_CASES: usize = 1000;
const MIN_ACCEPTED_SHARE: f64 = 0.95;
/// How many mutants of each case are tried, unless `TRUEXEC_TEST_MUTANTS` says.
const MUTANTS: u64 = 3;

fn main() -> Result<std::process::ExitCode> {
    let scratch = tempfile::tempdir()?;
    let Some(folder) = cases(scratch.path())? else {
        println!("SKIPPED: ONNX's operator cases need a Python with the onnx package; see docs/testing.md");
        return Ok(std::process::ExitCode::SUCCESS);
    };
    let version = std::fs::read_to_string(folder.join("version"))?;
    let entries: Vec<_> = folder.read_dir()?.map_ok(|entry| entry.path()).try_collect()?;
    let cases = entries.into_iter().filter(|path| path.is_dir()).sorted().collect_vec();
    let is_pinned = version == RELEASE.0;
    ensure!(!is_pinned || cases.len() == RELEASE.1, "there are {} cases, not {}", cases.len(), RELEASE.1);
    ensure!(cases.len() >= MIN_CASES, "there are only {} cases in {}", cases.len(), folder.display());
    if !is_pinned {
        println!(
            "These are the cases of onnx {version}, not {}: a refusal is shown, and only many are a failure.",
            RELEASE.0
        );
    }

    let device = truexec_tests::device()?;
    let (accepted, compared) = (Arc::new(Tally::default()), Arc::new(Tally::default()));
    let trial = |case: PathBuf| {
        let (device, name, accepted) = (device.clone(), name(&case), accepted.clone());
        let is_listed = REFUSED.lines().any(|line| line == name);
        let test = move || {
            let outcome = run(&case, &device);
            accepted.add(usize::from(outcome.is_ok() || is_listed), 1);
            match (outcome, is_listed) {
                (Ok(_), true) if is_pinned => bail!("it is no longer refused; take it out of refused.txt"),
                (Ok(outputs), _) => compare(&outputs, &read_npz(case.join("outputs.npz"))?),
                (Err(_), true) => Ok(()),
                (Err(error), false) if is_pinned => Err(error),
                (Err(error), false) => {
                    eprintln!("refused: {error:#}");
                    Ok(())
                }
            }
        };
        let kind = if is_listed { "refused" } else { "right" };
        let is_outdated = version.as_str() < RELEASE.0 && CORRECTED.contains(&name.as_str());
        Trial::test(format!("onnx/{kind}/{name}"), move || {
            test().map_err(|error| format!("{error:#}").into())
        })
        .with_ignored_flag(is_outdated)
    };
    let seeds = std::env::var("TRUEXEC_TEST_MUTANTS").map_or(Ok(MUTANTS), |count| count.parse())?;
    ensure!(seeds > 0, "TRUEXEC_TEST_MUTANTS must be positive; `--skip mutants` leaves them out");
    let mutate = |case: &PathBuf| {
        let (case, device, compared) = (case.clone(), device.clone(), compared.clone());
        Trial::test(format!("mutants/{}", name(&case)), move || {
            let count = mutants::check(&case, 0..seeds, &device).map_err(|error| format!("{error:#}"))?;
            compared.add(count, seeds as usize);
            Ok(())
        })
    };
    let with_live_sizes = Arc::new(Tally::default());
    let loosen = |case: &PathBuf| {
        let (case, tally) = (case.clone(), with_live_sizes.clone());
        Trial::test(format!("live/{}", name(&case)), move || {
            let compared = live::check(&case).map_err(|error| format!("{error:#}"))?;
            tally.add(compared.iter().filter(|&&was| was).count(), compared.len());
            Ok(())
        })
        .with_ignored_flag(!is_pinned)
    };
    // An expanded case has only operators that have cases of their own.
    let plain = cases.iter().filter(|case| !name(case).contains("_expanded"));
    let variants = plain.flat_map(|case| [mutate(case), loosen(case)]).collect_vec();
    let trials = cases.into_iter().map(trial).chain(variants).collect();
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);
    accepted.check("cases were accepted", MIN_ACCEPTED_SHARE)?;
    compared.check("mutants were run and compared", mutants::MIN_COMPARED_SHARE)?;
    with_live_sizes.check("live sizes were compared", live::MIN_COMPARED_SHARE)?;
    Ok(conclusion.exit_code())
}

/// How many of the tries got as far as a comparison. Each may be refused, so only their sum shows a dead suite.
#[derive(Default)]
struct Tally {
    reached: AtomicUsize,
    tried: AtomicUsize,
}

impl Tally {
    /// A filter that picks fewer tries than this may well pick only refusals.
    const MIN_TRIES: usize = 100;

    fn add(&self, reached: usize, tried: usize) {
        self.reached.fetch_add(reached, Relaxed);
        self.tried.fetch_add(tried, Relaxed);
    }

    fn check(&self, what: &str, min_share: f64) -> Result<()> {
        let (reached, tried) = (self.reached.load(Relaxed), self.tried.load(Relaxed));
        if tried > 0 {
            println!("{reached} of {tried} {what}");
        }
        ensure!(
            tried < Self::MIN_TRIES || reached as f64 >= min_share * tried as f64,
            "only {reached} of {tried} {what}"
        );
        Ok(())
    }
}

fn name(case: &Path) -> String {
    case.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The folder that `TRUEXEC_TEST_CASES` names, or else `scratch` once the cases are written to it.
fn cases(scratch: &Path) -> Result<Option<PathBuf>> {
    if let Some(folder) = std::env::var_os("TRUEXEC_TEST_CASES") {
        return Ok(Some(folder.into()));
    }
    let has_onnx = |python: &String| {
        Command::new(python)
            .args(["-c", "import onnx"])
            .stderr(Stdio::null())
            .status()
            .is_ok_and(|status| status.success())
    };
    let Some(python) = ["python3".into()].into_iter().chain(std::env::var("PYTHON")).find(has_onnx) else {
        return Ok(None);
    };
    ensure!(
        Command::new(python).args(["-c", WRITE_CASES]).arg(scratch).status()?.success(),
        "cannot write the cases"
    );
    Ok(Some(scratch.into()))
}

fn run(case: &Path, device: &Device) -> Result<Vec<(String, Tensor)>> {
    let mut options = BuildOptions::default();
    options.inputs = read_npz(case.join("inputs.npz"))?;
    let engine = Engine::build(Model::load(case.join("model.onnx"))?, device, &options)?;
    engine.context()?.run(&options.inputs)
}

fn compare(outputs: &[(String, Tensor)], references: &[(String, Tensor)]) -> Result<()> {
    ensure!(!references.is_empty(), "the case has no expected outputs");
    for (name, wanted) in references {
        let (_, found) = outputs
            .iter()
            .find(|output| output.0 == *name)
            .with_context(|| format!("`{name}` is missing"))?;
        let is_alike = (found.dtype(), found.shape()) == (wanted.dtype(), wanted.shape());
        ensure!(is_alike, "`{name}` is {found:?}, not {wanted:?}");
        let (relative, absolute) = if wanted.dtype() == DType::F16 { (4e-3, 2e-3) } else { (1e-3, 1e-5) };
        for (position, (found, wanted)) in found.scalars().zip(wanted.scalars()).enumerate() {
            let is_close = match (found, wanted) {
                (truexec_tensor::Scalar::Float(a), truexec_tensor::Scalar::Float(b)) => {
                    a == b
                        || a.is_nan() && b.is_nan()
                        || b.is_finite() && (a - b).abs() <= absolute + relative * b.abs()
                }
                _ => found == wanted,
            };
            ensure!(is_close, "element {position} of `{name}` is {found}, not {wanted}");
        }
    }
    Ok(())
}
