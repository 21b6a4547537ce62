//! Contexts that keep state, and decoders.

use crate::context::{Array, arrays};
use crate::dlpack::Borrowed;
use crate::options::on_host;
use crate::without_lock;
use anyhow::{Result, anyhow};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::{Mutex, MutexGuard};
use truexec_engine::{Engine, GenerateOptions, StateOptions};

pub type Pairs = BTreeMap<String, String>;

fn options(pairs: Pairs, capacity: Option<usize>) -> StateOptions {
    let mut options = StateOptions::default();
    (options.pairs, options.capacity) = (pairs, capacity);
    options
}

fn lock<T>(inner: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    inner.lock().map_err(|_| anyhow!("an earlier call broke this context; make a new one"))
}

/// Threads that share one take turns.
#[pyclass(frozen)]
pub struct StatefulContext(Mutex<truexec_engine::StatefulContext>);

impl StatefulContext {
    pub fn new(engine: &Engine, pairs: Pairs, capacity: Option<usize>) -> Result<Self> {
        engine.stateful_context(&options(pairs, capacity)).map(Mutex::new).map(Self)
    }
}

#[pymethods]
impl StatefulContext {
    fn run<'py>(&self, py: Python<'py>, inputs: Vec<Borrowed>) -> PyResult<Vec<Array<'py>>> {
        Ok(arrays(py, without_lock(py, || lock(&self.0)?.run(&on_host(&inputs)?))?))
    }

    fn reset(&self, py: Python) -> PyResult<()> {
        without_lock(py, || lock(&self.0)?.reset())
    }

    fn cached(&self, py: Python) -> PyResult<usize> {
        without_lock(py, || Ok(lock(&self.0)?.cached()))
    }

    fn pairs(&self, py: Python) -> PyResult<Pairs> {
        without_lock(py, || {
            Ok(lock(&self.0)?.pairs().map(|(input, output)| (input.into(), output.into())).collect())
        })
    }

    fn state<'py>(&self, py: Python<'py>, name: String) -> PyResult<Vec<Array<'py>>> {
        let tensor = without_lock(py, || lock(&self.0)?.state(&name))?;
        Ok(arrays(py, [(name, tensor)]))
    }
}

#[pyclass(frozen)]
pub struct Decoder(Mutex<truexec_engine::Decoder>);

impl Decoder {
    pub fn new(engine: &Engine, pairs: Pairs, capacity: Option<usize>) -> Result<Self> {
        engine.decoder(&options(pairs, capacity)).map(Mutex::new).map(Self)
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct GenerateRequest {
    prompts: Option<Vec<Vec<i64>>>,
    inputs: Vec<Borrowed>,
    tokens: usize,
    stop: Vec<i64>,
    on_token: Option<Py<PyAny>>,
}

#[pymethods]
impl Decoder {
    /// An exception of `on_token`, or Ctrl-C, ends the generation and is raised.
    fn generate<'py>(&self, py: Python<'py>, request: GenerateRequest) -> PyResult<Vec<Array<'py>>> {
        let (mut options, mut raised) = (GenerateOptions::new(request.tokens), None);
        options.stop.clone_from(&request.stop);
        let show = |ids: &[i64]| {
            let shown = Python::attach(|py| {
                py.check_signals()?;
                request.on_token.iter().try_for_each(|function| function.call1(py, (ids.to_vec(),)).map(drop))
            });
            raised = shown.err();
            if raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let generation = without_lock(py, || {
            let (mut decoder, mut inputs) = (lock(&self.0)?, on_host(&request.inputs)?);
            inputs.extend(
                request.prompts.as_ref().map_or(Ok(Vec::new()), |prompts| decoder.inputs_for(prompts))?,
            );
            decoder.generate(&inputs, &options, show)
        })?;
        raised.map_or_else(|| Ok(arrays(py, [("tokens".into(), generation.tokens)])), Err)
    }
}

/// Hugging Face's `tokenizer.json`.
#[pyclass(frozen)]
pub struct Tokenizer(truexec_data::Tokenizer);

#[pymethods]
impl Tokenizer {
    #[new]
    fn new(py: Python, path: std::path::PathBuf) -> PyResult<Self> {
        without_lock(py, || truexec_data::Tokenizer::load(path).map(Self))
    }

    fn encode(&self, py: Python, text: &str) -> PyResult<Vec<u32>> {
        without_lock(py, || self.0.encode(text))
    }

    fn decode(&self, py: Python, ids: Vec<u32>) -> PyResult<String> {
        without_lock(py, || self.0.decode(&ids))
    }
}
