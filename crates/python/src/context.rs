//! Running an engine on host arrays, or on the caller's GPU memory and stream.

use crate::dlpack::Borrowed;
use crate::options::on_host;
use crate::without_lock;
use anyhow::{Result, anyhow};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use std::sync::Mutex;
use truexec_engine::{DType, DeviceTensor, Engine, Tensor};

/// A name, NumPy's name of a type, a shape, and the elements.
pub type Array<'py> = (String, &'static str, Vec<usize>, Bound<'py, PyByteArray>);

/// Types that NumPy lacks are widened to `float32`.
pub fn arrays(py: Python<'_>, tensors: impl IntoIterator<Item = (String, Tensor)>) -> Vec<Array<'_>> {
    let array = |(name, tensor): (String, Tensor)| {
        let is_foreign = matches!(tensor.dtype(), DType::Bf16 | DType::F8E4M3 | DType::F8E5M2);
        let tensor = if is_foreign { tensor.cast(DType::F32) } else { tensor };
        (name, tensor.dtype().name(), tensor.shape().to_vec(), PyByteArray::new(py, tensor.bytes()))
    };
    tensors.into_iter().map(array).collect()
}

/// Threads that share one take turns.
#[pyclass(frozen)]
pub struct Context {
    inner: Mutex<truexec_engine::Context>,
    gpu: Option<usize>,
    #[pyo3(get)]
    needs_host_tensors: bool,
}

impl Context {
    pub fn new(engine: &Engine) -> Result<Self> {
        Ok(Self {
            inner: Mutex::new(engine.context()?),
            gpu: engine.summary().device.index,
            needs_host_tensors: engine.needs_host_tensors(),
        })
    }

    fn with<T: Send>(
        &self,
        py: Python,
        job: impl FnOnce(&mut truexec_engine::Context) -> Result<T> + Send,
    ) -> PyResult<T> {
        let lock =
            || self.inner.lock().map_err(|_| anyhow!("an earlier call broke this context; make a new one"));
        without_lock(py, || job(&mut *lock()?))
    }

    fn on_gpu<'a>(&self, tensors: &'a [Borrowed]) -> Result<Vec<DeviceTensor<'a>>> {
        tensors.iter().map(|tensor| tensor.on_gpu(self.gpu)).collect()
    }
}

type Layout = (String, &'static str, Vec<usize>, bool);

#[pymethods]
impl Context {
    fn run<'py>(&self, py: Python<'py>, inputs: Vec<Borrowed>) -> PyResult<Vec<Array<'py>>> {
        Ok(arrays(py, self.with(py, |context| context.run(&on_host(&inputs)?))?))
    }

    /// The name, the type and the shape of each output that these inputs give, and whether that shape is only a bound.
    fn prepare(&self, py: Python, inputs: Vec<Borrowed>) -> PyResult<Vec<Layout>> {
        self.with(py, |context| {
            let outputs = context.prepare(&self.on_gpu(&inputs)?)?;
            Ok(outputs
                .into_iter()
                .map(|output| (output.name, output.dtype.name(), output.shape, output.is_upper_bound))
                .collect())
        })
    }

    fn enqueue(
        &self,
        py: Python,
        stream: usize,
        inputs: Vec<Borrowed>,
        outputs: Vec<Borrowed>,
        wait: bool,
    ) -> PyResult<()> {
        self.with(py, |context| {
            // SAFETY: DLPack described each tensor, and each is on the engine's GPU. The Python half
            // keeps them alive, and passes on the user's promise that the stream is one.
            unsafe { context.enqueue(stream, &self.on_gpu(&inputs)?, &self.on_gpu(&outputs)?)? };
            if wait { context.synchronize() } else { Ok(()) }
        })
    }

    /// The shape of each output of the last inference that was queued.
    fn output_shapes(&self, py: Python) -> PyResult<Vec<Vec<usize>>> {
        self.with(py, |context| {
            Ok(context.output_layouts()?.into_iter().map(|output| output.shape).collect())
        })
    }

    fn synchronize(&self, py: Python) -> PyResult<()> {
        self.with(py, truexec_engine::Context::synchronize)
    }
}
