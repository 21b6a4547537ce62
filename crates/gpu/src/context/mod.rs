//! Runs an executable: one request's copies overlap with another's kernels, and events time each part.

mod callers;
mod kernels;

use crate::Executable;
use crate::kernel::Bound;
use crate::region::Block;
use crate::workspace::{Ports, Workspace};
use anyhow::{Context as _, Result};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use truexec_cuda::{Address, DeviceBuffer, Event, Graph, PinnedBuffer, Stream};
use truexec_tensor::Tensor;

/// Where a request's inputs are copied from, and its outputs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copies {
    /// Nowhere: they stay on the GPU.
    None,
    /// Page-locked memory.
    Pinned,
    /// Ordinary memory, which the driver copies once more.
    Pageable,
}

/// How one inference is run.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// What is copied.
    pub copies: Copies,
    /// Whether the kernels are launched as one graph.
    pub as_graph: bool,
    /// Whether the L2 cache is cleared first.
    pub cold_cache: bool,
}

/// The milliseconds that the parts of a request took.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names are the documentation")]
pub struct Timing {
    pub enqueue: f64,
    pub copy_in: f64,
    pub compute: f64,
    pub copy_out: f64,
}

/// Memory for the inputs and outputs, and the kernels bound to it.
struct Slot {
    block: Block,
    kernels: Vec<Bound>,
    graph: Graph,
}

/// The events before and after the copy in, the kernels, and the copy out.
type Marks = [[Event; 2]; 3];

struct InFlight {
    marks: Marks,
    copies: Copies,
    enqueue_ms: f64,
}

/// The memory and the streams to run one request at a time, with the next one queued.
pub struct Context {
    /// For copies in, kernels, and copies out.
    streams: [Stream; 3],
    ports: Ports,
    /// The second is made when two requests with copies are first in flight together.
    slots: Vec<Slot>,
    latest_slot: usize,
    workspace: Workspace,
    pinned: PinnedBuffer,
    pageable: Vec<u8>,
    cache_filler: Option<DeviceBuffer>,
    in_flight: VecDeque<InFlight>,
    spare_marks: Vec<Marks>,
    /// Whether the pinned memory has the latest inputs that the GPU lacks, and the latest outputs.
    pinned_is_ahead: [bool; 2],
    /// Addresses that a caller gave, latest first, and their graph if they came twice.
    calls: VecDeque<(Vec<Address>, Option<Graph>)>,
    call_done: Event,
    executable: Arc<Executable>,
}

impl Context {
    /// Takes the memory, and builds the graph.
    pub fn new(executable: Arc<Executable>) -> Result<Self> {
        let (gpu, ports) = (&executable.device.gpu, Ports::of(&executable.plan));
        let mut context = Self {
            streams: [Stream::new(gpu)?, Stream::new(gpu)?, Stream::new(gpu)?],
            pinned: PinnedBuffer::new(gpu, ports.bytes)?,
            workspace: Workspace::new(gpu, &executable.plan)?,
            call_done: Event::new(gpu)?,
            ports,
            slots: Vec::new(),
            latest_slot: 0,
            pageable: Vec::new(),
            cache_filler: None,
            in_flight: VecDeque::new(),
            spare_marks: Vec::new(),
            pinned_is_ahead: [false; 2],
            calls: VecDeque::new(),
            executable,
        };
        context.add_slot(context.workspace.ports.clone())?;
        Ok(context)
    }

    /// Takes the plan's inputs, in order. No request may be in flight.
    pub fn set_inputs(&mut self, inputs: &[Tensor]) -> Result<()> {
        self.call_done.synchronize()?;
        for (range, input) in self.ports.inputs.iter().zip(inputs) {
            self.pinned.as_mut_slice()[range.clone()].copy_from_slice(input.bytes());
        }
        self.pageable.clear();
        self.pinned_is_ahead[0] = true;
        Ok(())
    }

    /// Starts an inference. At most one other may be in flight.
    pub fn submit(&mut self, request: Request) -> Result<()> {
        let has_copies = request.copies != Copies::None;
        let number = usize::from(has_copies && !self.in_flight.is_empty() && self.latest_slot == 0);
        let marks = self.make_ready(request, number)?;
        let host = if request.copies == Copies::Pageable {
            self.pageable.as_mut_ptr() as Address
        } else {
            self.pinned.address()
        };
        let ([inward, compute, outward], slot) = (&self.streams, &self.slots[number]);
        let copy =
            |stream: &Stream, [start, end]: &[Event; 2], to: Address, from: Address, span: Range<usize>| {
                stream.record(start)?;
                // SAFETY: both blocks hold the span, and neither changes or is freed while a request is in flight.
                unsafe { stream.copy(to + span.start as Address, from + span.start as Address, span.len()) }?;
                stream.record(end)
            };

        let started = Instant::now();
        if has_copies {
            copy(inward, &marks[0], slot.block.address(), host, Ports::span(&self.ports.inputs))?;
            compute.wait(&marks[0][1])?;
        }
        if let Some(filler) = self.cache_filler.as_ref().filter(|_| request.cold_cache) {
            compute.fill(filler, 0, filler.bytes(), 0)?;
        }
        compute.record(&marks[1][0])?;
        // SAFETY: the slot is bound to memory that `self` owns, and dropping `self` waits for the streams.
        unsafe {
            match request.as_graph {
                true => compute.replay(&slot.graph)?,
                false => slot.kernels.iter().try_for_each(|kernel| kernel.launch(compute, true))?,
            }
        }
        compute.record(&marks[1][1])?;
        if has_copies {
            outward.wait(&marks[1][1])?;
            copy(outward, &marks[2], host, slot.block.address(), Ports::span(&self.ports.outputs))?;
        }
        let enqueue_ms = started.elapsed().as_secs_f64() * 1e3;

        self.latest_slot = number;
        self.pinned_is_ahead = [self.pinned_is_ahead[0] && number > 0, request.copies == Copies::Pinned];
        self.in_flight.push_back(InFlight { marks, copies: request.copies, enqueue_ms });
        Ok(())
    }

    /// Waits for the oldest request in flight.
    pub fn collect(&mut self) -> Result<Timing> {
        let InFlight { marks, copies, enqueue_ms } =
            self.in_flight.pop_front().context("no request is in flight")?;
        let has_copies = copies != Copies::None;
        marks[if has_copies { 2 } else { 1 }][1].synchronize()?;
        let time = |part: usize| {
            if has_copies || part == 1 { marks[part][1].since(&marks[part][0]) } else { Ok(0.0) }
        };
        let timing = Timing { enqueue: enqueue_ms, copy_in: time(0)?, compute: time(1)?, copy_out: time(2)? };
        self.spare_marks.push(marks);
        self.workspace.take_fault(&self.executable.plan).map(|()| timing)
    }

    /// The outputs of the latest request. None may be in flight.
    pub fn outputs(&self) -> Result<Vec<Tensor>> {
        let output = |(port, range): (&truexec_plan::Port, &Range<usize>)| {
            let bytes = match self.pinned_is_ahead[1] {
                true => self.pinned.as_slice()[range.clone()].to_vec(),
                false => self.slots[self.latest_slot].block.read(&self.streams[1], range.clone())?,
            };
            Tensor::from_bytes(port.dtype, port.shape.clone(), bytes)
        };
        self.executable.plan.outputs.iter().zip(&self.ports.outputs).map(output).collect()
    }

    /// Does beforehand whatever a request needs only once, so that none of it is timed.
    fn make_ready(&mut self, request: Request, slot: usize) -> Result<Marks> {
        if slot == self.slots.len() {
            self.add_slot(Block::new(&self.executable.device.gpu, self.ports.bytes)?)?;
        }
        match request.copies {
            Copies::None => self.use_first_slot()?,
            Copies::Pageable if self.pageable.is_empty() => self.pageable = self.pinned.as_slice().to_vec(),
            _ => {}
        }
        let gpu = &self.executable.device.gpu;
        if request.cold_cache && self.cache_filler.is_none() {
            self.cache_filler = Some(DeviceBuffer::new(gpu, 2 * gpu.properties().cache_bytes)?);
        }
        let pair = || anyhow::Ok([Event::new(gpu)?, Event::new(gpu)?]);
        self.spare_marks.pop().map_or_else(|| Ok([pair()?, pair()?, pair()?]), Ok)
    }

    /// Leaves the latest inputs in the first slot, for work that copies nothing.
    fn use_first_slot(&mut self) -> Result<()> {
        let span = Ports::span(&self.ports.inputs);
        if self.pinned_is_ahead[0] {
            self.slots[0].block.write(&self.streams[1], span.start, &self.pinned.as_slice()[span])?;
        }
        (self.latest_slot, self.pinned_is_ahead) = (0, [false; 2]);
        Ok(())
    }

    fn add_slot(&mut self, block: Block) -> Result<()> {
        let (kernels, graph) = self.bind(&self.ports.addresses(&block))?;
        self.slots.push(Slot { block, kernels, graph });
        Ok(())
    }

    fn bind(&self, addresses: &[Address]) -> Result<(Vec<Bound>, Graph)> {
        let kernels = self.executable.bind(&self.workspace, addresses)?;
        let graph = self.executable.branches.graph(&self.executable.device.gpu, &kernels)?;
        Ok((kernels, graph))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // A failure here has been, or will be, reported by a call that can return it.
        self.streams.iter().for_each(|stream| _ = stream.synchronize());
        _ = self.call_done.synchronize();
    }
}
