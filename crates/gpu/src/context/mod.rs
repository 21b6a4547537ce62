//! Runs an executable: one request's copies overlap with another's kernels, and events time each part.

mod callers;
mod repeat;

use crate::kernel::Bound;
use crate::region::Block;
use crate::state::State;
use crate::timer::Timer;
use crate::workspace::{Ports, Workspace};
use crate::{Arena, Executable, staging};
use anyhow::{Context as _, Result, bail};
use itertools::{Itertools, izip};
use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Instant;
use truexec_backend::{Request, Session, Timing};
use truexec_cuda::{Address, DeviceBuffer, Event, Graph, Stream};
use truexec_plan::{BufferId, Place};
use truexec_summary::Transfers;
use truexec_tensor::Tensor;

/// Memory for the inputs and outputs, and the kernels bound to it.
struct Slot {
    block: Block,
    kernels: Vec<Bound>,
    graph: Graph,
}

/// One of something for each stage of a request.
struct Stages<T> {
    copy_in: T,
    compute: T,
    copy_out: T,
}

impl<T> Stages<T> {
    fn new(make: impl Fn() -> Result<T>) -> Result<Self> {
        Ok(Self { copy_in: make()?, compute: make()?, copy_out: make()? })
    }
}

/// The events around one stage.
struct Interval {
    start: Event,
    end: Event,
}

impl Interval {
    fn ms(&self) -> Result<f64> {
        self.end.since(&self.start)
    }
}

type Marks = Stages<Interval>;

struct InFlight {
    marks: Marks,
    transfers: Transfers,
    enqueue_ms: f64,
}

/// The memory and the streams to run one request at a time, with the next one queued.
pub struct Context {
    streams: Stages<Stream>,
    /// Each only as long as it is live.
    ports: Ports,
    output_shapes: Vec<Vec<usize>>,
    /// Whether a caller's tensors may be smaller than the plan's.
    has_live_shapes: bool,
    /// The second is made when two requests with copies are first in flight together.
    slots: Vec<Slot>,
    latest_slot: usize,
    workspace: Workspace,
    arena: Arc<Arena>,
    pageable: Vec<u8>,
    cache_filler: Option<DeviceBuffer>,
    in_flight: VecDeque<InFlight>,
    spare_marks: Vec<Marks>,
    /// Whether the pinned memory has inputs that the first slot lacks.
    has_pending_inputs: bool,
    /// Whether the pinned memory has the latest outputs.
    has_pinned_outputs: bool,
    /// Addresses that a caller gave, latest first, and their graph if they came twice.
    calls: VecDeque<(Vec<Address>, Option<Graph>)>,
    /// Made when a caller first leaves the counts out.
    counts: Option<callers::Counts>,
    /// Whether the graphs are of the tuned kernels that followed generic ones.
    has_caught_up: bool,
    /// Made when inferences are first repeated.
    repeats: Vec<repeat::Queued>,
    executable: Arc<Executable>,
}

impl Context {
    /// Takes the memory, and builds the graph.
    pub fn new(executable: Arc<Executable>, state: Arc<State>, arena: Arc<Arena>) -> Result<Self> {
        let (gpu, ports) = (&executable.uploaded.device.gpu, Ports::of(&executable.uploaded.plan));
        let mut context = Self {
            streams: Stages::new(|| Stream::new(gpu))?,
            workspace: Workspace::on(gpu, &executable.uploaded.plan, state, arena.memory.clone())?,
            arena,
            ports,
            output_shapes: executable.uploaded.plan.outputs.iter().map(|port| port.shape.clone()).collect(),
            has_live_shapes: false,
            slots: Vec::new(),
            latest_slot: 0,
            pageable: Vec::new(),
            cache_filler: None,
            in_flight: VecDeque::new(),
            spare_marks: Vec::new(),
            has_pending_inputs: false,
            has_pinned_outputs: false,
            calls: VecDeque::new(),
            counts: None,
            has_caught_up: executable.tuned().is_some(),
            repeats: Vec::new(),
            executable,
        };
        context.add_slot(context.workspace.ports.clone())?;
        context.streams.compute.upload(&context.slots[0].graph)?;
        Ok(context)
    }

    /// Does beforehand whatever a request needs only once, so that none of it is timed.
    fn make_ready(&mut self, request: Request, slot: usize) -> Result<Marks> {
        self.catch_up()?;
        if slot == self.slots.len() {
            self.add_slot(self.arena.second_ports()?)?;
        }
        match request.transfers {
            Transfers::None => self.use_first_slot()?,
            Transfers::Pageable if self.pageable.is_empty() => {
                self.pageable = self.arena.pinned().as_slice()[..self.ports.bytes].to_vec()
            }
            _ => {}
        }
        let gpu = &self.executable.uploaded.device.gpu;
        if request.cold_cache && self.cache_filler.is_none() {
            self.cache_filler = Some(DeviceBuffer::new(gpu, 2 * gpu.properties().cache_bytes)?);
        }
        let interval = || Ok(Interval { start: Event::new(gpu)?, end: Event::new(gpu)? });
        self.spare_marks.pop().map_or_else(|| Stages::new(interval), Ok)
    }

    /// Leaves the latest inputs in the first slot, for work that copies nothing.
    fn use_first_slot(&mut self) -> Result<()> {
        let (to, from) = (self.slots[0].block.address(), self.arena.pinned().address());
        if self.has_pending_inputs {
            // SAFETY: both hold the inputs, and whoever calls this waits for the stream before they change.
            unsafe { copy_ports(&self.streams.compute, to, from, &self.ports.inputs) }?;
        }
        (self.latest_slot, self.has_pending_inputs, self.has_pinned_outputs) = (0, false, false);
        Ok(())
    }

    fn add_slot(&mut self, block: Block) -> Result<()> {
        let (kernels, graph) = self.bind(&self.ports.addresses(&block))?;
        self.slots.push(Slot { block, kernels, graph });
        Ok(())
    }

    fn bind(&self, addresses: &[Address]) -> Result<(Vec<Bound>, Graph)> {
        let (uploaded, kernels) = (&self.executable.uploaded, self.executable.kernels());
        let bound = uploaded.bind(kernels, &self.workspace, addresses)?;
        let graph = kernels.branches.graph(&uploaded.device.gpu, &bound)?;
        Ok((bound, graph))
    }

    /// Counts a request, and changes to tuned kernels once they are there. The driver keeps a graph that still runs.
    fn catch_up(&mut self) -> Result<()> {
        let Some(tuner) = self.executable.tuner.as_ref().filter(|_| !self.has_caught_up) else {
            return Ok(());
        };
        tuner.count_request();
        if tuner.kernels().is_some() {
            for number in 0..self.slots.len() {
                let (kernels, graph) = self.bind(&self.ports.addresses(&self.slots[number].block))?;
                (self.slots[number].kernels, self.slots[number].graph) = (kernels, graph);
            }
            self.calls.iter_mut().for_each(|(_, graph)| *graph = None);
            self.has_caught_up = true;
        }
        Ok(())
    }
}

/// Queues the copies of `ranges` from one block of ports to another.
///
/// # Safety
/// Both must hold the ranges, and stay as they are until the copies are done.
unsafe fn copy_ports(stream: &Stream, to: Address, from: Address, ranges: &[Range<usize>]) -> Result<()> {
    // SAFETY: the caller gives the same promise.
    Ports::copies(ranges).try_for_each(|part| unsafe {
        stream.copy(to + part.start as Address, from + part.start as Address, part.len())
    })
}

impl Session for Context {
    fn set_live_shapes(&mut self, inputs: &[Vec<usize>], outputs: &[Vec<usize>]) {
        let (plan, Ports { inputs: sources, outputs: targets, .. }) =
            (&self.executable.uploaded.plan, &mut self.ports);
        for (range, port, shape) in
            izip!(sources, &plan.inputs, inputs).chain(izip!(targets, &plan.outputs, outputs))
        {
            range.end = range.start + port.bytes().min(shape.iter().product::<usize>() * port.dtype.size());
        }
        self.output_shapes[..outputs.len()].clone_from_slice(outputs);
        self.has_live_shapes = true;
    }

    fn set_inputs(&mut self, inputs: &[Tensor]) -> Result<()> {
        self.arena.call_done.synchronize()?;
        for (range, input) in self.ports.inputs.iter().zip(inputs) {
            staging::copy(
                &mut self.arena.pinned().as_mut_slice()[range.clone()][..input.bytes().len()],
                input.bytes(),
            )?;
        }
        self.pageable.clear();
        self.has_pending_inputs = true;
        Ok(())
    }

    fn submit(&mut self, request: Request) -> Result<()> {
        let has_copies = request.transfers != Transfers::None;
        let number = usize::from(has_copies && !self.in_flight.is_empty() && self.latest_slot == 0);
        let marks = self.make_ready(request, number)?;
        let host = if request.transfers == Transfers::Pageable {
            self.pageable.as_mut_ptr() as Address
        } else {
            self.arena.pinned().address()
        };
        let (Stages { copy_in, compute, copy_out }, slot) = (&self.streams, &self.slots[number]);
        let copy = |stream: &Stream,
                    Interval { start, end }: &Interval,
                    to: Address,
                    from: Address,
                    ranges: &[Range<usize>]| {
            stream.record(start)?;
            // SAFETY: both blocks hold the ranges, and neither changes or is freed while a request is in flight.
            unsafe { copy_ports(stream, to, from, ranges) }?;
            stream.record(end)
        };

        let started = Instant::now();
        if has_copies {
            copy(copy_in, &marks.copy_in, slot.block.address(), host, &self.ports.inputs)?;
            compute.wait(&marks.copy_in.end)?;
        }
        if let Some(filler) = self.cache_filler.as_ref().filter(|_| request.cold_cache) {
            compute.fill(filler, 0, filler.bytes(), 0)?;
        }
        compute.record(&marks.compute.start)?;
        // SAFETY: the slot is bound to memory that `self` owns, and dropping `self` waits for the streams.
        unsafe {
            match request.cuda_graph {
                true => compute.replay(&slot.graph)?,
                false => slot.kernels.iter().try_for_each(|kernel| kernel.launch(compute, true))?,
            }
        }
        compute.record(&marks.compute.end)?;
        if has_copies {
            copy_out.wait(&marks.compute.end)?;
            copy(copy_out, &marks.copy_out, host, slot.block.address(), &self.ports.outputs)?;
        }
        let enqueue_ms = started.elapsed().as_secs_f64() * 1e3;

        self.latest_slot = number;
        self.has_pending_inputs &= number > 0;
        self.has_pinned_outputs = request.transfers == Transfers::Pinned;
        self.in_flight.push_back(InFlight { marks, transfers: request.transfers, enqueue_ms });
        Ok(())
    }

    fn collect(&mut self) -> Result<Timing> {
        let InFlight { marks, transfers, enqueue_ms } =
            self.in_flight.pop_front().context("no request is in flight")?;
        let mut timing = Timing::default();
        if transfers == Transfers::None {
            marks.compute.end.synchronize()?;
        } else {
            marks.copy_out.end.synchronize()?;
            (timing.copy_in_ms, timing.copy_out_ms) = (marks.copy_in.ms()?, marks.copy_out.ms()?);
        }
        (timing.enqueue_ms, timing.compute_ms) = (enqueue_ms, marks.compute.ms()?);
        self.spare_marks.push(marks);
        self.workspace.take_fault(&self.executable.uploaded.plan).map(|()| timing)
    }

    fn outputs(&mut self) -> Result<Vec<Tensor>> {
        let (pinned, stream) = (self.arena.pinned(), &self.streams.compute);
        // The driver would stage a copy to pageable memory too, but on one core.
        if !self.has_pinned_outputs {
            let from = self.slots[self.latest_slot].block.address();
            // SAFETY: both hold the outputs, and this waits.
            unsafe { copy_ports(stream, pinned.address(), from, &self.ports.outputs) }?;
            stream.synchronize()?;
        }
        let staged = self.ports.outputs.iter().map(|range| &pinned.as_slice()[range.clone()]).collect_vec();
        let copies = self.arena.output_memory().copies_of(&staged)?;
        izip!(&self.executable.uploaded.plan.outputs, &self.output_shapes, copies)
            .map(|(port, shape, bytes)| Tensor::from_bytes(port.dtype, shape.clone(), bytes))
            .collect()
    }

    fn repeat(&mut self, count: usize, each: &mut dyn FnMut(Vec<Tensor>) -> ControlFlow<()>) -> Result<()> {
        self.repeat_queued(count, each)
    }

    fn profile(&mut self) -> Result<Vec<f64>> {
        self.catch_up()?;
        self.use_first_slot()?;
        let timer = Timer::new(&self.executable.uploaded.device.gpu, &self.streams.compute)?;
        // SAFETY: `self` owns the memory. No kernel reads what it writes, so repeating one changes nothing.
        let times = self.slots[0].kernels.iter().map(|kernel| unsafe { timer.kernels(&[kernel], 1) });
        let times = times.flatten_ok().try_collect()?;
        self.workspace.take_fault(&self.executable.uploaded.plan).map(|()| times)
    }

    fn run_kernel(&mut self, position: usize) -> Result<()> {
        self.use_first_slot()?;
        // SAFETY: `self` owns the memory, and waits.
        unsafe { self.slots[0].kernels[position].launch(&self.streams.compute, false) }?;
        self.streams.compute.synchronize()?;
        self.workspace.take_fault(&self.executable.uploaded.plan)
    }

    fn read_buffer(&mut self, id: BufferId) -> Result<Vec<u8>> {
        let buffer = &self.executable.uploaded.plan[id];
        let (block, start) = match buffer.place {
            Place::Arena(offset) => (&self.workspace.intermediate(offset), 0),
            Place::Output(position) => {
                (&self.slots[self.latest_slot].block, self.ports.outputs[position].start)
            }
            _ => bail!("{id} is not written by an inference"),
        };
        block.read(&self.streams.compute, start..start + buffer.bytes())
    }

    fn zero_buffer(&mut self, id: BufferId) -> Result<()> {
        let buffer = &self.executable.uploaded.plan[id];
        let Place::Arena(offset) = buffer.place else { bail!("{id} is not in the arena") };
        self.workspace.intermediate(offset).write(&self.streams.compute, 0, &vec![0; buffer.bytes()])
    }

    unsafe fn enqueue(
        &mut self,
        stream: usize,
        inputs: &[Address],
        small: &[Tensor],
        outputs: &[Address],
    ) -> Result<()> {
        let mut addresses = self.ports.addresses(&self.slots[0].block);
        addresses[..inputs.len()].copy_from_slice(inputs);
        addresses[self.ports.inputs.len()..][..outputs.len()].copy_from_slice(outputs);
        self.latest_slot = 0;
        if let Some(left_out) = self.ports.outputs.get(outputs.len()).filter(|_| self.counts.is_none()) {
            self.counts = Some(callers::Counts::new(&self.executable.uploaded.device.gpu, left_out.clone())?);
        }
        // SAFETY: the caller gives the same promise.
        unsafe { self.enqueue_for_caller(stream, &addresses, small) }
    }

    fn synchronize(&mut self) -> Result<()> {
        self.arena.call_done.synchronize()?;
        self.workspace.take_fault(&self.executable.uploaded.plan)
    }

    fn take_counts(&mut self) -> Vec<Vec<u8>> {
        self.counts.as_mut().map_or_else(Vec::new, callers::Counts::take)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // A failure here has been, or will be, reported by a call that can return it.
        let Stages { copy_in, compute, copy_out } = &self.streams;
        [copy_in, compute, copy_out].iter().for_each(|stream| _ = stream.synchronize());
        _ = self.arena.call_done.synchronize();
    }
}
