//! An execution context: the memory of one inference at a time, for each shape that it has lately run.
//!
//! Names, types, shapes and byte counts are checked here, so a back end is never given wrong ones.

use crate::backend::Session;
use crate::device_tensor::addresses;
use crate::engine::CACHED_SHAPES;
use crate::padding::resized;
use crate::specialization::{Specialization, Values};
use crate::{DeviceTensor, Engine, KernelCheck, Magnitude, OutputLayout, Request, Shapes, Timing, shapes};
use anyhow::{Context as _, Result, ensure};
use itertools::Itertools;
use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;
use truexec_error::{ErrorKind, OrKind};
use truexec_plan::Port;
use truexec_summary::{DeviceKind, PlanSummary};
use truexec_tensor::{DType, Tensor};

/// One request may be copied in while the one before it computes.
const MAX_IN_FLIGHT: usize = 2;

/// Runs an engine. Each thread needs its own.
pub struct Context {
    engine: Engine,
    /// The first is for the present inputs.
    slots: VecDeque<Slot>,
    inputs: Option<Vec<Tensor>>,
    /// A request with a CPU segment is finished when it is submitted, and has its timing here.
    in_flight: VecDeque<Option<Timing>>,
    has_outputs: bool,
    tail_outputs: Vec<Tensor>,
    /// What the outputs are cut back to, if the inputs were padded.
    output_shapes: Option<Vec<Vec<usize>>>,
}

/// The memory for one set of shapes.
struct Slot {
    specialization: Arc<Specialization>,
    session: Box<dyn Session>,
}

impl Slot {
    fn new(specialization: Arc<Specialization>) -> Result<Self> {
        Ok(Self { session: specialization.compiled.executable.clone().session()?, specialization })
    }
}

impl Context {
    pub(crate) fn new(engine: Engine) -> Result<Self> {
        let slots = [Slot::new(engine.0.prepared[0].clone())?].into();
        Ok(Self {
            engine,
            slots,
            inputs: None,
            in_flight: VecDeque::new(),
            has_outputs: false,
            tail_outputs: Vec::new(),
            output_shapes: None,
        })
    }

    /// One inference on host tensors. The outputs come in the model's order.
    pub fn run(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Vec<(String, Tensor)>> {
        self.set_inputs(inputs)?;
        self.submit(Request::default())?;
        self.collect()?;
        self.outputs()
    }

    /// Takes the inputs of the requests that follow. The first use of new shapes compiles for them.
    pub fn set_inputs(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<()> {
        self.ensure_idle()?;
        let described = inputs.iter().map(|(name, tensor)| (name.as_ref(), tensor.dtype(), tensor.shape()));
        let mut values = self.engine.0.prepared[0].bound.clone();
        let shapes = self.checked_shapes(described, &values).or_kind(ErrorKind::BadInput)?;
        values.extend(inputs.iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor.clone())));
        let padding = self.engine.padding(&shapes, &values).or_kind(ErrorKind::BadInput)?;
        self.switch(padding.as_ref().map_or(&shapes, |padding| &padding.larger.shapes), &values)?;
        self.output_shapes = padding.map(|padding| padding.outputs);
        let ports = self.slots[0].specialization.compiled.plan.inputs.iter();
        let ordered: Vec<_> = ports.map(|port| resized(&values[&port.name], &port.shape)).try_collect()?;
        self.slots[0].session.set_inputs(&ordered)?;
        self.inputs = Some(ordered);
        Ok(())
    }

    /// Starts an inference on the present inputs. Two may be in flight.
    pub fn submit(&mut self, request: Request) -> Result<()> {
        self.present_inputs()?;
        self.check_weights()?;
        ensure!(
            self.in_flight.len() < MAX_IN_FLIGHT,
            ErrorKind::BadCall.error("two requests are in flight already; collect one first")
        );
        self.has_outputs = false;
        let Slot { specialization, session } = &mut self.slots[0];
        session.submit(request)?;
        let finished = if specialization.tail.is_some() {
            let mut timing = session.collect()?;
            timing.compute_ms += self.run_tail()?;
            Some(timing)
        } else {
            None
        };
        self.in_flight.push_back(finished);
        Ok(())
    }

    /// Waits for the oldest request in flight. The time of a CPU segment is part of its compute time.
    pub fn collect(&mut self) -> Result<Timing> {
        let finished = self
            .in_flight
            .pop_front()
            .with_context(|| ErrorKind::BadCall.error("no request is in flight; submit one first"))?;
        let timing = finished.map_or_else(|| self.slots[0].session.collect(), Ok);
        self.has_outputs = timing.is_ok();
        timing
    }

    /// The outputs of the last request, once all have been collected.
    pub fn outputs(&mut self) -> Result<Vec<(String, Tensor)>> {
        self.ensure_idle()?;
        ensure!(
            self.has_outputs,
            ErrorKind::BadCall
                .error("no request has succeeded on these inputs; submit and collect one first")
        );
        // A file that was rewritten during the inference may have given it other weights.
        self.check_weights()?;
        let Slot { specialization, session } = &mut self.slots[0];
        let mut tensors =
            if specialization.tail.is_some() { self.tail_outputs.clone() } else { session.outputs()? };
        for (tensor, shape) in tensors.iter_mut().zip(self.output_shapes.iter().flatten()) {
            *tensor = resized(tensor, shape)?;
        }
        Ok(self.engine.outputs().iter().map(|output| output.name.clone()).zip(tensors).collect())
    }

    /// Runs one inference, and returns the milliseconds of each kernel of [`Context::summary`].
    pub fn profile(&mut self) -> Result<Vec<f64>> {
        self.ensure_idle()?;
        self.present_inputs()?;
        self.check_weights()?;
        let mut times = self.slots[0].session.profile()?;
        if self.slots[0].specialization.tail.is_some() {
            times.push(self.run_tail()?);
        }
        Ok(times)
    }

    /// Runs each kernel on the device, and on the CPU from the device's own inputs, and compares
    /// each buffer that they write.
    pub fn check_kernels(&self) -> Result<Vec<KernelCheck>> {
        self.engine.0.source.check_files()?;
        self.slots[0].specialization.compiled.check_kernels(self.present_inputs()?)
    }

    /// Runs the kernels one by one, and returns the largest value of each 16-bit buffer that they write.
    #[doc(hidden)]
    pub fn magnitudes(&self) -> Result<Vec<Magnitude>> {
        self.check_weights()?;
        crate::magnitudes::magnitudes(&self.slots[0].specialization.compiled, self.present_inputs()?)
    }

    /// What is executed for the present shapes.
    pub fn summary(&self) -> &PlanSummary {
        &self.slots[0].specialization.summary
    }

    /// [`Context::summary`], with the FLOPs that a CPU segment did in the last request. They depend on the data.
    #[doc(hidden)]
    pub fn executed(&mut self) -> Result<PlanSummary> {
        let (mut summary, Slot { specialization, session }) = (self.summary().clone(), &mut self.slots[0]);
        let segment = summary.kernels.last_mut().filter(|_| self.has_outputs);
        if let Some((tail, kernel)) = specialization.tail.as_ref().zip(segment) {
            kernel.flops = tail.flops(&session.outputs()?, &truexec_cpu::evaluate)?;
            kernel.wider_because = (kernel.flops > 0)
                .then(|| "its shapes depend on the data, so it runs in the CPU segment".into());
        }
        Ok(summary)
    }

    /// Makes these the present input shapes, and returns the outputs that [`Context::enqueue`] then writes.
    pub fn prepare(&mut self, inputs: &[DeviceTensor]) -> Result<Vec<OutputLayout>> {
        self.ensure_idle()?;
        let bound = self.engine.0.prepared[0].bound.clone();
        let shapes = self
            .checked_shapes(inputs.iter().map(|input| (input.name, input.dtype, input.shape)), &Values::new())
            .or_kind(ErrorKind::BadInput)?;
        self.switch(&shapes, &bound)?;
        let specialization = &self.slots[0].specialization;
        ensure!(
            specialization.tail.is_none() && specialization.bound.is_empty(),
            ErrorKind::BadInput.error(
                "this model's shapes depend on values that the host must see, so it needs host tensors"
            )
        );
        let ports = specialization.compiled.plan.outputs.iter();
        Ok(ports.cloned().map(|Port { name, dtype, shape }| OutputLayout { name, dtype, shape }).collect())
    }

    /// Queues one inference on the caller's CUDA `stream` and device memory, and returns at once.
    ///
    /// `stream` is a `CUstream` or `cudaStream_t`; zero is the default stream. An index that is out of
    /// range is reported by [`Context::synchronize`].
    ///
    /// # Safety
    /// The stream and the memory must belong to the engine's GPU, and stay valid until the inference is
    /// done. Each tensor must be as large as it is described, and no output may overlap another tensor.
    pub unsafe fn enqueue(
        &mut self,
        stream: usize,
        inputs: &[DeviceTensor],
        outputs: &[DeviceTensor],
    ) -> Result<()> {
        let present = &self.slots[0].specialization;
        let is_ready = present.tail.is_none() && present.bound.is_empty() && self.in_flight.is_empty();
        let sources = match addresses(&present.compiled.plan.inputs, inputs, "input") {
            Ok(sources) if is_ready => sources,
            _ => {
                self.prepare(inputs)?;
                addresses(&self.slots[0].specialization.compiled.plan.inputs, inputs, "input")
                    .or_kind(ErrorKind::BadInput)?
            }
        };
        let Slot { specialization, session } = &mut self.slots[0];
        let targets = addresses(&specialization.compiled.plan.outputs, outputs, "output")
            .or_kind(ErrorKind::BadInput)?;
        (self.inputs, self.has_outputs) = (None, false);
        // SAFETY: the caller vouches for the stream and the memory, whose sizes are the plan's.
        unsafe { session.enqueue(stream, &sources, &targets) }
    }

    /// Waits for all that [`Context::enqueue`] queued, and fails if an index was out of range.
    pub fn synchronize(&mut self) -> Result<()> {
        self.slots.iter_mut().try_for_each(|slot| slot.session.synchronize())
    }

    fn ensure_idle(&self) -> Result<()> {
        ensure!(
            self.in_flight.is_empty(),
            ErrorKind::BadCall.error("a request is in flight; collect it first")
        );
        Ok(())
    }

    /// The CPU reads weights where they are mapped. A GPU has its own, and goes on whatever becomes of the files.
    fn check_weights(&self) -> Result<()> {
        let reads_files =
            self.summary().device.kind == DeviceKind::Cpu || self.slots[0].specialization.tail.is_some();
        if reads_files { self.engine.0.source.check_files() } else { Ok(()) }
    }

    fn present_inputs(&self) -> Result<&[Tensor]> {
        self.inputs
            .as_deref()
            .with_context(|| ErrorKind::BadCall.error("the context has no inputs; set them first"))
    }

    /// Returns its milliseconds.
    fn run_tail(&mut self) -> Result<f64> {
        let (started, Slot { specialization, session }) = (Instant::now(), &mut self.slots[0]);
        if let Some(tail) = &specialization.tail {
            self.tail_outputs =
                tail.run(&session.outputs()?, &truexec_cpu::evaluate).or_kind(ErrorKind::BadInput)?;
        }
        Ok(started.elapsed().as_secs_f64() * 1e3)
    }

    /// The shapes of all inputs. Those that have `defaults` need not be given.
    fn checked_shapes<'a>(
        &self,
        given: impl Iterator<Item = (&'a str, DType, &'a [usize])>,
        defaults: &Values,
    ) -> Result<Shapes> {
        let (declared, mut shapes) = (self.engine.inputs(), Shapes::default());
        for (name, dtype, shape) in given {
            ensure!(!name.is_empty(), "an input has no name");
            let wanted = shapes::find(declared, name)?;
            let kind = wanted.type_name();
            ensure!(
                wanted.dtype == Some(dtype),
                "the input `{name}` must be {kind}, but it is {dtype}; convert it"
            );
            ensure!(
                shapes.0.insert(name.into(), shape.into()).is_none(),
                "the input `{name}` is given twice"
            );
        }
        for (name, tensor) in defaults {
            shapes.0.entry(name.clone()).or_insert_with(|| tensor.shape().into());
        }
        let mut missing = declared
            .iter()
            .filter(|input| !shapes.0.contains_key(&input.name))
            .map(|input| &input.name)
            .peekable();
        ensure!(missing.peek().is_none(), "no data was given for the input `{}`", missing.join("`, `"));
        Ok(shapes)
    }

    fn switch(&mut self, shapes: &Shapes, values: &Values) -> Result<()> {
        let entry = match self.slots.iter().position(|slot| slot.specialization.serves(shapes, values)) {
            Some(position) => self.slots.remove(position),
            None => {
                let slot = Slot::new(self.engine.specialization(shapes, values)?)?;
                self.slots.truncate(self.engine.0.prepared.len() + CACHED_SHAPES - 1);
                Some(slot)
            }
        };
        entry.into_iter().for_each(|entry| self.slots.push_front(entry));
        (self.inputs, self.has_outputs) = (None, false);
        Ok(())
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Context for {} on {}", self.slots[0].specialization.shapes, self.engine.device())
    }
}
