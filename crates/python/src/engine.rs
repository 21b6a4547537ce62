//! Building, loading and measuring engines.

use crate::context::{Array, Context, arrays};
use crate::dlpack::Borrowed;
use crate::errors::{Keywords, OrRaise};
use crate::options::{BuildRequest, GivenShapes, on_host};
use crate::state::{Decoder, Pairs, StatefulContext};
use crate::without_lock;
use anyhow::{Context as _, Result, ensure};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use truexec_bench::{Bench, Inputs, Interrupt, Length, Options};
use truexec_engine::{Device, Transfers};
use truexec_error::ErrorKind;
use truexec_report::{Arrivals, to_json};
use truexec_serve::Opened;

#[pyclass(frozen)]
pub struct Engine {
    opened: Opened,
    /// What it was built or loaded from.
    path: PathBuf,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct BenchRequest {
    inputs: Vec<Borrowed>,
    shapes: GivenShapes,
    duration: Option<f64>,
    iterations: Option<usize>,
    streams: usize,
    serial: bool,
    transfers: bool,
    cuda_graph: bool,
    profile: bool,
}

#[pyfunction]
pub fn build(py: Python, path: PathBuf, device: &str, request: BuildRequest) -> PyResult<Engine> {
    without_lock(py, || {
        let options = request.options()?;
        Ok(Engine { opened: Opened::build(&path, &Device::open(device.parse()?)?, &options)?, path })
    })
}

#[pyfunction]
pub fn load(py: Python, path: PathBuf, device: &str) -> PyResult<Engine> {
    without_lock(py, || Ok(Engine { opened: Opened::load(&path, &Device::open(device.parse()?)?)?, path }))
}

#[pymethods]
impl Engine {
    #[getter]
    fn notes(&self) -> Vec<String> {
        self.opened.notes.iter().map(|note| note.spell(&Keywords)).collect()
    }

    /// What the search for the best precision tried, as JSON.
    #[getter]
    fn search(&self) -> PyResult<String> {
        to_json(&self.opened.search).or_raise()
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        without_lock(py, || self.opened.save(&path))
    }

    fn context(&self, py: Python) -> PyResult<Context> {
        without_lock(py, || Context::new(&self.opened.engine))
    }

    fn stateful_context(
        &self,
        py: Python,
        pairs: Pairs,
        capacity: Option<usize>,
    ) -> PyResult<StatefulContext> {
        without_lock(py, || StatefulContext::new(&self.opened.engine, pairs, capacity))
    }

    fn decoder(&self, py: Python, pairs: Pairs, capacity: Option<usize>) -> PyResult<Decoder> {
        without_lock(py, || Decoder::new(&self.opened.engine, pairs, capacity))
    }

    /// As JSON.
    fn summary(&self) -> PyResult<String> {
        to_json(self.opened.engine.summary()).or_raise()
    }

    fn why_no_gpu(&self) -> Option<&str> {
        self.opened.engine.device().why_no_gpu()
    }

    fn __repr__(&self) -> String {
        format!("<truexec.{:?}>", self.opened.engine)
    }

    fn metadata(&self) -> BTreeMap<String, String> {
        self.opened.engine.metadata().clone()
    }

    fn generate_inputs<'py>(
        &self,
        py: Python<'py>,
        shapes: GivenShapes,
        seed: u64,
    ) -> PyResult<Vec<Array<'py>>> {
        let inputs = without_lock(py, || self.opened.engine.generate_inputs_for(&shapes.read()?, seed))?;
        Ok(arrays(py, inputs.into_iter().map(|input| (input.name, input.tensor))))
    }

    /// The report, as JSON.
    fn bench(&self, py: Python, request: BenchRequest) -> PyResult<String> {
        let bench = |interrupt| {
            let (mut inputs, mut options) = (Inputs::default(), Options::default());
            (inputs.given, inputs.shapes) = (on_host(&request.inputs)?, request.shapes.read()?);
            ensure!(
                request.iterations.is_none() || request.duration.is_none(),
                ErrorKind::BadOption.error("give iterations or a duration, not both")
            );
            let duration = request
                .duration
                .map(Duration::try_from_secs_f64)
                .transpose()
                .with_context(|| ErrorKind::BadOption.error("in the duration"))?;
            let timed = duration.map(|duration| Length::AtLeast(duration, 1));
            options.length = request.iterations.map(Length::Iterations).or(timed).unwrap_or_default();
            (options.profile, options.interrupt) = (request.profile, interrupt);
            let load = &mut options.load;
            (load.streams, load.cuda_graph) = (request.streams, request.cuda_graph);
            load.arrivals = if request.serial { Arrivals::Serial } else { Arrivals::Pipelined };
            load.transfers = if request.transfers { Transfers::Pinned } else { Transfers::None };
            let mut bench = Bench::new(&self.opened.engine, &inputs)?;
            bench.facts_mut().model = self.path.file_name().unwrap_or_default().to_string_lossy().into();
            to_json(&bench.run(&options)?)
        };
        without_lock(py, || until_signal(bench))
    }
}

/// Runs `job` beside this thread, which meanwhile lets Python handle signals, so that Ctrl-C stops it.
fn until_signal<T: Send>(job: impl FnOnce(Interrupt) -> Result<T> + Send) -> Result<T> {
    const PATIENCE: Duration = Duration::from_millis(100);
    let (interrupt, (sender, outcome)) = (Interrupt::default(), mpsc::channel());
    std::thread::scope(|scope| {
        let for_job = interrupt.clone();
        scope.spawn(move || sender.send(job(for_job)).is_ok());
        loop {
            match outcome.recv_timeout(PATIENCE) {
                Err(RecvTimeoutError::Timeout) => {
                    Python::attach(|py| py.check_signals()).inspect_err(|_| interrupt.raise())?;
                }
                received => return received?,
            }
        }
    })
}
