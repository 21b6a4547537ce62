//! An execution context: the memory of one inference at a time, which the plans for all shapes share.
//!
//! Names, types, shapes and byte counts are checked here, so a back end is never given wrong ones.

mod hosted;
mod segment;
mod slot;
mod staging;
mod trace;

use crate::arena::GrowingArena;
use crate::device_tensor::addresses;
use crate::specialization::Values;
use crate::tensors::{check_complete, checked_shapes, described, resized};
use crate::{DeviceTensor, Engine, KernelCheck, Magnitude, OutputLayout, Request, Shapes, Timing, ValueInfo};
use anyhow::{Context as _, Result, ensure};
use hosted::Finished;
use itertools::Itertools;
use segment::Segment;
use slot::Slot;
use staging::Staging;
use std::collections::VecDeque;
use std::fmt;
use trace::Trace;
use truexec_backend::NO_DEVICE_MEMORY;
use truexec_cuda::Stream;
use truexec_error::{ErrorKind, OrKind};
use truexec_plan::Port;
use truexec_summary::{DeviceKind, PlanSummary};
use truexec_tensor::{DType, Tensor};

/// One request may be copied in while the one before it computes.
const MAX_IN_FLIGHT: usize = 2;

/// Runs an engine. Each thread needs its own.
pub struct Context {
    engine: Engine,
    head: Segment,
    has_inputs: bool,
    /// A request that needs the host is finished when it is submitted, and has its timing here.
    in_flight: VecDeque<Option<Timing>>,
    has_outputs: bool,
    /// The outputs of the last request, if the host saw it through.
    hosted_outputs: Option<Vec<Tensor>>,
    /// What that request went through.
    trace: Trace,
    /// Whether the last inference at the present shapes was on the caller's memory.
    has_enqueued: bool,
    staging: Staging,
    /// What the outputs are cut back to, if the inputs were padded.
    output_shapes: Option<Vec<Vec<usize>>>,
}

impl Context {
    pub(crate) fn new(engine: Engine, arena: GrowingArena) -> Result<Self> {
        Ok(Self {
            head: Segment::of_ready(&engine.0, arena)?,
            staging: Staging::new(engine.outputs()),
            engine,
            has_inputs: false,
            in_flight: VecDeque::new(),
            has_outputs: false,
            hosted_outputs: None,
            trace: Trace::default(),
            has_enqueued: false,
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

    /// Takes the inputs of the requests that follow. See [`Engine::compiling_shapes`] for those that compile.
    pub fn set_inputs(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<()> {
        self.ensure_idle()?;
        let mut values = self.engine.0.prepared[0].bound.clone();
        let shapes = self.checked_shapes(described(inputs), &values).or_kind(ErrorKind::BadInput)?;
        values.extend(inputs.iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor.clone())));
        let padding = self.engine.padding(&shapes, &values).or_kind(ErrorKind::BadInput)?;
        self.switch(padding.as_ref().map_or(&shapes, |padding| &padding.larger.shapes), &values)?;
        let run = padding.as_ref().map_or(&shapes, |padding| &padding.larger.shapes);
        let input = |input: &ValueInfo| resized(&values[&input.name], &run.0[&input.name]);
        let ordered: Vec<_> = self.engine.inputs().iter().map(input).try_collect()?;
        self.output_shapes = padding.map(|padding| padding.outputs);
        self.head.present_mut().set_inputs(ordered)?;
        self.has_inputs = true;
        Ok(())
    }

    /// Starts an inference on the present inputs. Two may be in flight.
    pub fn submit(&mut self, request: Request) -> Result<()> {
        self.ensure_inputs()?;
        self.check_weights()?;
        ensure!(
            self.in_flight.len() < MAX_IN_FLIGHT,
            ErrorKind::BadCall.error("two requests are in flight already; collect one first")
        );
        (self.has_outputs, self.hosted_outputs) = (false, None);
        let finished = match self.head.present().specialization.is_one_launch() {
            true => self.head.present_mut().session.submit(request).map(|()| None)?,
            false => Some(self.see_through(request)?),
        };
        self.in_flight.push_back(finished);
        Ok(())
    }

    fn see_through(&mut self, request: Request) -> Result<Timing> {
        self.trace = Trace::default();
        let Finished { outputs, timing, trace } = hosted::run(&self.engine.0, &mut self.head, request)?;
        (self.hosted_outputs, self.trace) = (Some(outputs), trace);
        Ok(timing)
    }

    /// Waits for the oldest request in flight. The time of a CPU segment is part of its compute time.
    pub fn collect(&mut self) -> Result<Timing> {
        let finished = self
            .in_flight
            .pop_front()
            .with_context(|| ErrorKind::BadCall.error("no request is in flight; submit one first"))?;
        let timing = finished.map_or_else(|| self.head.present_mut().session.collect(), Ok);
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
        let mut tensors =
            self.hosted_outputs.clone().map_or_else(|| self.head.present_mut().outputs(), Ok)?;
        for (tensor, shape) in tensors.iter_mut().zip(self.output_shapes.iter().flatten()) {
            *tensor = resized(tensor, shape)?;
        }
        Ok(self.engine.outputs().iter().map(|output| output.name.clone()).zip(tensors).collect())
    }

    /// Runs one inference, and returns the milliseconds of each kernel of [`Context::summary`].
    pub fn profile(&mut self) -> Result<Vec<f64>> {
        self.ensure_idle()?;
        self.ensure_inputs()?;
        self.check_weights()?;
        if !self.head.present().specialization.is_one_launch() {
            self.see_through(Request::default())?;
        }
        self.trace.profile(self.head.present_mut())
    }

    /// Runs each kernel on the device, and on the CPU from the device's own inputs, and compares
    /// each buffer that they write.
    pub fn check_kernels(&self) -> Result<Vec<KernelCheck>> {
        self.engine.0.source.check_files()?;
        self.head.present().specialization.compiled.check_kernels(&self.present_inputs()?)
    }

    /// Runs the kernels one by one, and returns the largest value of each 16-bit buffer that they write.
    #[doc(hidden)]
    pub fn magnitudes(&self) -> Result<Vec<Magnitude>> {
        self.check_weights()?;
        crate::magnitudes::magnitudes(&self.head.present().specialization.compiled, &self.present_inputs()?)
    }

    /// Tunes the present shapes for every context, and waits for that. Returns whether they needed it.
    ///
    /// On a GPU, shapes that were not prepared run generic kernels at once. Without this call they are tuned in the
    /// background, once they have had a few hundred requests.
    pub fn tune(&self) -> Result<bool> {
        self.head.tune(&self.engine.0)
    }

    /// What is executed for the present shapes.
    pub fn summary(&self) -> &PlanSummary {
        self.trace.summary(self.head.present())
    }

    /// [`Context::summary`], with the FLOPs that a CPU segment did in the last request. They depend on the data.
    #[doc(hidden)]
    pub fn executed(&self) -> Result<PlanSummary> {
        self.trace.executed(self.head.present())
    }

    /// Makes these the present input shapes, and returns the outputs that [`Context::enqueue`] then writes.
    ///
    /// Where the data decides a size, this is its bound, and [`Context::output_layouts`] tells the size afterwards.
    pub fn prepare(&mut self, inputs: &[DeviceTensor]) -> Result<Vec<OutputLayout>> {
        self.ensure_idle()?;
        let bound = self.engine.0.prepared[0].bound.clone();
        let shapes = self
            .checked_shapes(inputs.iter().map(|input| (input.name, input.dtype, input.shape)), &Values::new())
            .or_kind(ErrorKind::BadInput)?;
        self.switch(&shapes, &bound)?;
        ensure!(
            self.head.present().specialization.bound.is_empty(),
            ErrorKind::BadInput.error(
                "this model's shapes depend on values that the host must see, so it needs host tensors"
            )
        );
        if self.has_cpu_segment() {
            let layout =
                |Port { name, dtype, shape }| OutputLayout { name, dtype, shape, is_upper_bound: true };
            return Ok(self.staging.bounds.iter().cloned().map(layout).collect());
        }
        self.head.present_mut().set_shapes(&shapes)?;
        let Slot { specialization, ports, .. } = self.head.present();
        let layout = |(position, Port { name, dtype, shape })| OutputLayout {
            name,
            dtype,
            shape,
            is_upper_bound: specialization.live.is_counted(position),
        };
        Ok(ports.outputs.iter().cloned().enumerate().map(layout).collect())
    }

    /// Queues one inference on the caller's CUDA `stream` and device memory, and returns at once.
    ///
    /// `stream` is a `CUstream` or `cudaStream_t`; zero is the default stream. An index that is out of
    /// range is reported by [`Context::synchronize`]. With a CPU segment, the tensors are copied to the host and back, and
    /// the call waits for the inference.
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
        let Slot { specialization, grown, ports, .. } = self.head.present();
        let is_ready = !specialization.needs_host_tensors() && grown.is_none() && self.in_flight.is_empty();
        let sources = match addresses(&ports.inputs, inputs, "input") {
            Ok(sources) if is_ready => sources,
            _ => {
                self.prepare(inputs)?;
                if self.has_cpu_segment() {
                    // SAFETY: the caller gives the same promise.
                    return unsafe { self.run_staged(stream, inputs, outputs) };
                }
                addresses(&self.head.present().ports.inputs, inputs, "input").or_kind(ErrorKind::BadInput)?
            }
        };
        let targets =
            addresses(&self.head.present().ports.outputs, outputs, "output").or_kind(ErrorKind::BadInput)?;
        (self.has_inputs, self.has_outputs, self.has_enqueued) = (false, false, true);
        // SAFETY: the caller vouches for the stream and the memory, whose sizes are the plan's.
        unsafe { self.head.enqueue(&self.engine.0, stream, &sources, &targets) }
    }

    /// # Safety
    /// As for [`Context::enqueue`].
    unsafe fn run_staged(
        &mut self,
        stream: usize,
        inputs: &[DeviceTensor],
        outputs: &[DeviceTensor],
    ) -> Result<()> {
        let backend = self.engine.0.device.backend.clone();
        let gpu = backend.gpu().with_context(|| ErrorKind::BadInput.error(NO_DEVICE_MEMORY))?;
        let port = |input: &DeviceTensor| Port {
            name: input.name.into(),
            dtype: input.dtype,
            shape: input.shape.into(),
        };
        addresses(&inputs.iter().map(port).collect_vec(), inputs, "input").or_kind(ErrorKind::BadInput)?;
        let targets = addresses(&self.staging.bounds, outputs, "output").or_kind(ErrorKind::BadInput)?;
        // SAFETY: the caller vouches for the stream and the memory, whose sizes are checked.
        unsafe {
            let stream = Stream::from_raw(gpu, stream as _);
            let read = |input: &DeviceTensor<'_>| {
                anyhow::Ok((input.name.to_owned(), staging::read(gpu, &stream, input)?))
            };
            let results = self.run(&inputs.iter().map(read).collect::<Result<Vec<_>>>()?)?;
            self.staging.write(gpu, &stream, &results, &targets)?;
        }
        (self.has_inputs, self.has_outputs, self.has_enqueued) = (false, false, true);
        Ok(())
    }

    /// Waits for all that [`Context::enqueue`] queued, and fails if any of it met an index out of range.
    ///
    /// A size that the data decides and nothing bounds may outgrow its memory. This then fails with
    /// [`ErrorKind::CapacityExceeded`], and [`Context::prepare`] has larger layouts for another try.
    pub fn synchronize(&mut self) -> Result<()> {
        let waited = self.head.synchronize(&self.engine.0).and(self.staging.check());
        self.has_enqueued &= waited.is_ok();
        waited
    }

    /// Does what [`Context::synchronize`] does, and returns the outputs of the last inference at the sizes that the data
    /// gave them. Each lies dense at the start of its memory.
    pub fn output_layouts(&mut self) -> Result<Vec<OutputLayout>> {
        ensure!(
            self.has_enqueued,
            ErrorKind::BadCall
                .error("no inference has succeeded on the caller's memory at these shapes; enqueue first")
        );
        self.synchronize()?;
        if self.has_cpu_segment() {
            return Ok(self.staging.written.clone());
        }
        let layout = |(port, shape): (&Port, _)| OutputLayout {
            name: port.name.clone(),
            dtype: port.dtype,
            shape,
            is_upper_bound: false,
        };
        let slot = self.head.present();
        Ok(slot.specialization.outputs.iter().zip(slot.enqueued_shapes()?).map(layout).collect())
    }

    fn has_cpu_segment(&self) -> bool {
        self.head.present().specialization.tail.is_some()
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
        let device = &self.head.present().specialization.summary.device;
        let reads_files = device.kind == DeviceKind::Cpu || self.has_cpu_segment();
        if reads_files { self.engine.0.source.check_files() } else { Ok(()) }
    }

    fn ensure_inputs(&self) -> Result<()> {
        ensure!(self.has_inputs, ErrorKind::BadCall.error("the context has no inputs; set them first"));
        Ok(())
    }

    /// As the plan takes them.
    fn present_inputs(&self) -> Result<Vec<Tensor>> {
        self.ensure_inputs()?;
        self.head.present().plan_inputs()
    }

    /// The shapes of all inputs. Those that have `defaults` need not be given.
    fn checked_shapes<'a>(
        &self,
        given: impl Iterator<Item = (&'a str, DType, &'a [usize])>,
        defaults: &Values,
    ) -> Result<Shapes> {
        let mut shapes = checked_shapes(self.engine.inputs(), given)?;
        for (name, tensor) in defaults {
            shapes.0.entry(name.clone()).or_insert_with(|| tensor.shape().into());
        }
        check_complete(self.engine.inputs(), |name| shapes.0.contains_key(name))?;
        Ok(shapes)
    }

    fn switch(&mut self, shapes: &Shapes, values: &Values) -> Result<()> {
        let engine = &self.engine.0;
        let ready = engine.ready_for(shapes, values)?;
        (self.has_inputs, self.has_outputs, self.has_enqueued) = (false, false, false);
        (self.hosted_outputs, self.trace) = Default::default();
        match ready {
            Some(ready) => self.head.switch_to(engine, ready),
            None => self.head.switch(
                engine,
                |own| own.serves(shapes, values),
                || engine.specialization(shapes, values),
            ),
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "Context for {} on {}",
            self.head.present().specialization.shapes,
            self.engine.device()
        )
    }
}
