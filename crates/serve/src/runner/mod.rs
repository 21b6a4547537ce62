//! Answers requests whose tensors lie in the caller's memory, on the host or on any GPU.
//!
//! A request that runs by itself, unpadded, is read and written in place where it lies on the engine's GPU.
//! All else goes through staging memory. A request that is at fault fails alone.

mod inference;
mod staging;

use crate::batching::Group;
use crate::{Buffer, Copier, Service, catching_panics};
use anyhow::{Result, anyhow, ensure};
use inference::Inference;
use itertools::{Itertools, izip};
use staging::Staging;
use std::sync::Arc;
use std::time::Instant;
use truexec_engine::{Context, DType, Shapes};
use truexec_error::ErrorKind;
use truexec_tensor::Dims;

/// A dense, row-major tensor of a request.
#[derive(Clone, Debug)]
pub struct Input {
    /// The model's name for it.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// Its elements.
    pub buffer: Buffer,
}

/// One caller's inputs, and the places for its outputs.
///
/// # Safety
/// Every buffer that it gives must be valid for as long as it lives, and no output's may overlap another.
pub unsafe trait Request {
    /// Its inputs, in any order.
    fn inputs(&self) -> &[Input];

    /// Memory for an output, or `None` if the caller does not want it. It is asked at most once for each.
    fn output(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Result<Option<Buffer>>;
}

/// When the stages of an inference began. On a GPU, copies of inputs that were still under way count as compute.
#[derive(Clone, Copy, Debug)]
pub struct Times {
    /// The gathering of the inputs.
    pub start: Instant,
    /// The computation.
    pub compute: Instant,
    /// The scattering of the outputs.
    pub outputs: Instant,
}

impl Times {
    /// All at this moment.
    pub fn now() -> Self {
        let now = Instant::now();
        Self { start: now, compute: now, outputs: now }
    }
}

/// A request that is done.
pub struct Answer<R> {
    /// The request.
    pub request: R,
    /// Whether its outputs are written.
    pub outcome: Result<()>,
}

/// One inference, with the requests that it answered.
pub struct Execution<R> {
    /// Its requests.
    pub answers: Vec<Answer<R>>,
    /// When it ran.
    pub times: Times,
}

/// An execution context, and the memory in which it puts batches together. Each thread needs its own.
pub struct Runner {
    service: Arc<Service>,
    context: Context,
    copier: Copier,
    /// `None` if the engine takes host tensors.
    staging: Option<Staging>,
}

impl Runner {
    /// Takes the memory for the shapes that the engine was built for.
    pub fn new(service: Arc<Service>) -> Result<Self> {
        let engine = &service.engine;
        let gpu = engine.summary().device.index.filter(|_| !engine.needs_host_tensors());
        let staging = gpu.map(Staging::new).transpose()?;
        Ok(Self { context: engine.context()?, copier: Copier::default(), staging, service })
    }

    /// Takes the memory and makes the CUDA graphs of the max and the prepared shapes now, so that no request waits for that.
    pub fn warm_up(&mut self) -> Result<()> {
        let engine = self.service.engine.clone();
        let max = Some(engine.shape_range().1).filter(|_| engine.has_run_time_sizes());
        let prepared =
            engine.prepared_shapes().chain(max).unique().filter(|_| self.staging.is_some()).collect_vec();
        // The largest comes first, since staging memory that grows moves.
        for shapes in prepared.into_iter().sorted_by_key(|shapes| shapes.elements()).rev() {
            let data = engine.generate_inputs_for(shapes, 0)?;
            let inputs = data.iter().map(|input| Input {
                name: input.name.clone(),
                dtype: input.tensor.dtype(),
                shape: input.tensor.shape().into(),
                buffer: Buffer::of(input.tensor.bytes()),
            });
            let mut request = WarmUp(inputs.collect());
            // Addresses get a graph of their own when they come back. Made-up data may well be out of range.
            for _ in 0..2 {
                self.run(&mut request).or_else(|error| {
                    if ErrorKind::of(&error) == ErrorKind::BadInput { Ok(()) } else { Err(error) }
                })?;
            }
        }
        Ok(())
    }

    /// Answers one request.
    pub fn run(&mut self, request: &mut impl Request) -> Result<()> {
        let shapes = self.checked_shapes(request.inputs())?;
        let run = self.service.shapes_alone(&shapes);
        self.infer(std::slice::from_mut(request), &[shapes], &run, &mut Times::now())?.into_iter().collect()
    }

    /// Answers `requests` in as few inferences as it can, and hands each to `done` as soon as it has ended.
    pub fn run_batch<R: Request>(&mut self, requests: Vec<R>, done: &mut impl FnMut(Execution<R>)) {
        let (mut waiting, mut shapes) = (Vec::new(), Vec::new());
        for request in requests {
            match self.checked_shapes(request.inputs()) {
                Ok(checked) => {
                    waiting.push(Some(request));
                    shapes.push(checked);
                }
                Err(error) => done(Execution {
                    answers: vec![Answer { request, outcome: Err(error) }],
                    times: Times::now(),
                }),
            }
        }
        for Group { members, shapes: run } in self.service.group(&shapes) {
            let mut requests = members.iter().filter_map(|&member| waiting[member].take()).collect_vec();
            let (own, mut times) =
                (members.iter().map(|&member| shapes[member].clone()).collect_vec(), Times::now());
            let outcomes = match self.infer(&mut requests, &own, &run, &mut times) {
                Ok(outcomes) => outcomes,
                // Values such as an index can be at fault too, and only running each request shows whose.
                Err(error) if requests.len() > 1 && ErrorKind::of(&error) == ErrorKind::BadInput => {
                    requests.into_iter().for_each(|request| self.run_batch(vec![request], done));
                    continue;
                }
                Err(error) => {
                    let copy = |_| Err(anyhow!(ErrorKind::of(&error).error(format!("{error:#}"))));
                    requests.iter().map(copy).collect()
                }
            };
            let answers = izip!(requests, outcomes).map(|(request, outcome)| Answer { request, outcome });
            done(Execution { answers: answers.collect(), times });
        }
    }

    /// The outcome of each request, or what kept the inference from running. No copy is under way afterwards.
    fn infer(
        &mut self,
        requests: &mut [impl Request],
        own: &[Shapes],
        run: &Shapes,
        times: &mut Times,
    ) -> Result<Vec<Result<()>>> {
        let Self { service, context, copier, staging } = self;
        let mut inference = Inference { service, context, copier, requests, own, run, times };
        let outcomes = catching_panics(|| match staging {
            Some(staging) => inference.on_gpu(staging),
            None => inference.on_host(),
        });
        self.copier.wait().and(outcomes)
    }

    /// Checks what copying relies on. The engine checks the rest.
    fn checked_shapes(&self, inputs: &[Input]) -> Result<Shapes> {
        let mut shapes = Shapes::default();
        for Input { name, dtype, shape, buffer } in inputs {
            let refusal = |why: String| ErrorKind::BadInput.error(format!("the input `{name}` {why}"));
            if let Some(declared) = self.service.engine.inputs().iter().find(|input| input.name == *name) {
                let wanted = declared.type_name();
                ensure!(
                    declared.dtype == Some(*dtype),
                    refusal(format!("must be {wanted}, but it is {dtype}"))
                );
            }
            let needed = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size));
            ensure!(
                needed == Some(buffer.bytes),
                refusal(format!("has {} bytes, which is not {dtype} {}", buffer.bytes, Dims(shape)))
            );
            ensure!(shapes.0.insert(name.clone(), shape.clone()).is_none(), refusal("is given twice".into()));
        }
        Ok(shapes)
    }
}

/// A request that wants no output.
struct WarmUp(Vec<Input>);

// SAFETY: the data of its inputs outlives it.
unsafe impl Request for WarmUp {
    fn inputs(&self) -> &[Input] {
        &self.0
    }

    fn output(&mut self, _: &str, _: DType, _: &[usize]) -> Result<Option<Buffer>> {
        Ok(None)
    }
}
