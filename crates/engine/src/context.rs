//! An execution context: the memory of one inference at a time, which the plans for all shapes share.
//!
//! Names, types, shapes and byte counts are checked here, so a back end is never given wrong ones.

use crate::backend::{Arena, ArenaSize};
use crate::device_tensor::addresses;
use crate::engine::CACHED_SHAPES;
use crate::padding::resized;
use crate::slot::Slot;
use crate::specialization::{Specialization, Values};
use crate::{
    DeviceTensor, Engine, KernelCheck, Magnitude, OutputLayout, Request, Shapes, Timing, ValueInfo, shapes,
};
use anyhow::{Context as _, Result, ensure};
use itertools::Itertools;
use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use truexec_error::{ErrorKind, OrKind};
use truexec_import::BrokenAssumption;
use truexec_plan::Port;
use truexec_summary::{DeviceKind, PlanSummary};
use truexec_tensor::{DType, Tensor};

/// One request may be copied in while the one before it computes.
const MAX_IN_FLIGHT: usize = 2;

/// Runs an engine. Each thread needs its own.
pub struct Context {
    engine: Engine,
    /// `None` if the engine was built for one set of shapes.
    arena: Option<Arc<dyn Arena>>,
    /// The first is for the present inputs.
    slots: VecDeque<Slot>,
    has_inputs: bool,
    /// A request that needs the host is finished when it is submitted, and has its timing here.
    in_flight: VecDeque<Option<Timing>>,
    has_outputs: bool,
    /// Whether the last inference of the first slot was on the caller's memory.
    has_enqueued: bool,
    /// What the outputs are cut back to, if the inputs were padded.
    output_shapes: Option<Vec<Vec<usize>>>,
}

impl Context {
    /// Whatever is ready gets its slot now, so that no request waits for a CUDA graph to be made.
    pub(crate) fn new(engine: Engine, arena: Option<Arc<dyn Arena>>) -> Result<Self> {
        let slots = engine.0.ready().map(|ready| Slot::new(ready.clone(), arena.clone())).try_collect()?;
        Ok(Self {
            engine,
            arena,
            slots,
            has_inputs: false,
            in_flight: VecDeque::new(),
            has_outputs: false,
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
        let described = inputs.iter().map(|(name, tensor)| (name.as_ref(), tensor.dtype(), tensor.shape()));
        let mut values = self.engine.0.prepared[0].bound.clone();
        let shapes = self.checked_shapes(described, &values).or_kind(ErrorKind::BadInput)?;
        values.extend(inputs.iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor.clone())));
        let padding = self.engine.padding(&shapes, &values).or_kind(ErrorKind::BadInput)?;
        self.switch(padding.as_ref().map_or(&shapes, |padding| &padding.larger.shapes), &values)?;
        let run = padding.as_ref().map_or(&shapes, |padding| &padding.larger.shapes);
        let input = |input: &ValueInfo| resized(&values[&input.name], &run.0[&input.name]);
        let ordered: Vec<_> = self.engine.inputs().iter().map(input).try_collect()?;
        self.output_shapes = padding.map(|padding| padding.outputs);
        self.slots[0].set_inputs(ordered)?;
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
        self.has_outputs = false;
        let finished = self.slots[0].submit(&self.engine.0, request)?;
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
        let mut tensors = self.slots[0].outputs()?;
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
        self.slots[0].profile(&self.engine.0)
    }

    /// Runs each kernel on the device, and on the CPU from the device's own inputs, and compares
    /// each buffer that they write.
    pub fn check_kernels(&self) -> Result<Vec<KernelCheck>> {
        self.engine.0.source.check_files()?;
        self.slots[0].specialization.compiled.check_kernels(&self.present_inputs()?)
    }

    /// Runs the kernels one by one, and returns the largest value of each 16-bit buffer that they write.
    #[doc(hidden)]
    pub fn magnitudes(&self) -> Result<Vec<Magnitude>> {
        self.check_weights()?;
        crate::magnitudes::magnitudes(&self.slots[0].specialization.compiled, &self.present_inputs()?)
    }

    /// Tunes the present shapes for every context, and waits for that. Returns whether they needed it.
    ///
    /// On a GPU, shapes that were not prepared run generic kernels at once. Without this call they are tuned in the
    /// background, once they have had a few hundred requests.
    pub fn tune(&self) -> Result<bool> {
        self.slots[0].tune(&self.engine.0)
    }

    /// What is executed for the present shapes.
    pub fn summary(&self) -> &PlanSummary {
        self.slots[0].summary()
    }

    /// [`Context::summary`], with the FLOPs that a CPU segment did in the last request. They depend on the data.
    #[doc(hidden)]
    pub fn executed(&mut self) -> Result<PlanSummary> {
        if self.has_outputs { self.slots[0].executed() } else { Ok(self.summary().clone()) }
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
        let specialization = &self.slots[0].specialization;
        ensure!(
            specialization.tail.is_none() && specialization.bound.is_empty(),
            ErrorKind::BadInput.error(
                "this model's shapes depend on values that the host must see, so it needs host tensors"
            )
        );
        self.slots[0].set_shapes(&shapes)?;
        let Slot { specialization, ports, .. } = &self.slots[0];
        let layout = |(position, Port { name, dtype, shape })| OutputLayout {
            name,
            dtype,
            shape,
            is_bound: specialization.live.is_counted(position),
        };
        Ok(ports.outputs.iter().cloned().enumerate().map(layout).collect())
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
        let sources = match addresses(&self.slots[0].ports.inputs, inputs, "input") {
            Ok(sources) if is_ready => sources,
            _ => {
                self.prepare(inputs)?;
                addresses(&self.slots[0].ports.inputs, inputs, "input").or_kind(ErrorKind::BadInput)?
            }
        };
        let Slot { specialization, session, resolved, ports, .. } = &mut self.slots[0];
        let targets = addresses(&ports.outputs, outputs, "output").or_kind(ErrorKind::BadInput)?;
        (self.has_inputs, self.has_outputs, self.has_enqueued) = (false, false, true);
        // SAFETY: the caller vouches for the stream and the memory, whose sizes are the plan's.
        unsafe { session.enqueue(stream, &sources, &specialization.live.extra_inputs(resolved), &targets) }
    }

    /// Waits for all that [`Context::enqueue`] queued. Fails if an index was out of range, or as
    /// [`Context::output_layouts`] does.
    pub fn synchronize(&mut self) -> Result<()> {
        let waited = self.slots.iter_mut().try_for_each(|slot| slot.session.synchronize());
        if self.has_enqueued && self.slots[0].specialization.live.checks_counts() {
            self.enqueued_shapes()?;
        }
        waited
    }

    /// Waits for the last [`Context::enqueue`], and returns its outputs at the sizes that the data gave them. Each lies
    /// dense at the start of its memory, which [`Context::prepare`] sized for the most that it can hold.
    ///
    /// A size that nothing bounds may outgrow that memory. This then fails with [`ErrorKind::OutOfMemory`], and
    /// `prepare` has larger layouts for another try.
    pub fn output_layouts(&mut self) -> Result<Vec<OutputLayout>> {
        ensure!(
            self.has_enqueued,
            ErrorKind::BadCall.error("nothing was enqueued at these shapes; enqueue first")
        );
        self.synchronize()?;
        let shapes = self.enqueued_shapes()?;
        let layout = |(port, shape): (&Port, _)| OutputLayout {
            name: port.name.clone(),
            dtype: port.dtype,
            shape,
            is_bound: false,
        };
        Ok(self.slots[0].specialization.outputs.iter().zip(shapes).map(layout).collect())
    }

    fn enqueued_shapes(&mut self) -> Result<Vec<Vec<usize>>> {
        let shapes = self.slots[0].enqueued_shapes();
        let Some(broken) = shapes.as_ref().err().and_then(|error| error.downcast_ref::<BrokenAssumption>())
        else {
            return shapes;
        };
        self.has_enqueued = false;
        ensure!(
            broken.needed.is_some(),
            ErrorKind::BadInput.error(format!("{broken}; run this request on host tensors"))
        );
        self.slots[0].grow(&self.engine.0, broken)?;
        shapes.context(
            ErrorKind::OutOfMemory
                .error("the context now has more room, so prepare and enqueue the request again"),
        )
    }

    /// Whether `error` says that a size outgrew its room, and that another try will have more.
    pub fn has_grown(error: &anyhow::Error) -> bool {
        error.is::<BrokenAssumption>()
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

    fn ensure_inputs(&self) -> Result<()> {
        ensure!(self.has_inputs, ErrorKind::BadCall.error("the context has no inputs; set them first"));
        Ok(())
    }

    /// As the plan takes them.
    fn present_inputs(&self) -> Result<Vec<Tensor>> {
        self.ensure_inputs()?;
        self.slots[0].plan_inputs()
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
        ensure!(
            missing.peek().is_none(),
            "no data was given for the input {}",
            truexec_tensor::quoted_names(missing)
        );
        Ok(shapes)
    }

    fn switch(&mut self, shapes: &Shapes, values: &Values) -> Result<()> {
        let ready = self.engine.0.ready_for(shapes, values)?;
        let serves = |Slot { specialization: own, .. }: &Slot| {
            ready.map_or_else(|| own.serves(shapes, values), |ready| own.grew_from(ready))
        };
        let slot = match self.slots.iter().position(serves) {
            Some(position) => self.slots.remove(position),
            None => Some(self.new_slot(self.engine.0.specialization(shapes, values)?)?),
        };
        slot.into_iter().for_each(|slot| self.slots.push_front(slot));
        (self.has_inputs, self.has_outputs, self.has_enqueued) = (false, false, false);
        Ok(())
    }

    /// A slot for what was compiled while a request waited. The longest unused of those makes room for it.
    fn new_slot(&mut self, specialization: Arc<Specialization>) -> Result<Slot> {
        let engine = &self.engine.0;
        let fits = engine.arena.holds(ArenaSize::of(&specialization.compiled.plan));
        let slot = Slot::new(specialization, self.arena.clone().filter(|_| fits))?;
        let is_cached = |slot: &Slot| !engine.ready().any(|ready| slot.specialization.grew_from(ready));
        if let Some(oldest) = self.slots.iter().positions(is_cached).nth(CACHED_SHAPES - 1) {
            self.slots.remove(oldest);
        }
        Ok(slot)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Context for {} on {}", self.slots[0].specialization.shapes, self.engine.device())
    }
}
