//! The device memory of a plan's states.

use anyhow::Result;
use std::ops::Range;
use truexec_cuda::{Address, DeviceBuffer, Gpu, Stream};
use truexec_plan::{ALIGNMENT, Plan};

pub struct State {
    memory: DeviceBuffer,
    places: Vec<Range<usize>>,
    stream: Stream,
}

impl State {
    /// Zeros for each of the states of `plan`.
    pub fn new(gpu: &Gpu, plan: &Plan) -> Result<Self> {
        let mut bytes = 0;
        let place = |port: &truexec_plan::Port| {
            let start = bytes;
            bytes += port.bytes().next_multiple_of(ALIGNMENT);
            start..start + port.bytes()
        };
        let places = plan.states.iter().map(place).collect();
        let state = Self { memory: DeviceBuffer::new(gpu, bytes)?, places, stream: Stream::new(gpu)? };
        truexec_backend::State::clear(&state).map(|()| state)
    }

    pub fn address(&self, position: usize) -> Address {
        self.memory.address() + self.places[position].start as Address
    }
}

impl truexec_backend::State for State {
    fn clear(&self) -> Result<()> {
        if self.places.is_empty() {
            return Ok(());
        }
        self.stream.fill(&self.memory, 0, self.memory.bytes(), 0)?;
        self.stream.synchronize()
    }

    fn read(&self, position: usize) -> Result<Vec<u8>> {
        self.stream.read(&self.memory, self.places[position].start, self.places[position].len())
    }

    fn write(&self, position: usize, bytes: &[u8]) -> Result<()> {
        self.stream.write(&self.memory, self.places[position].start, bytes)
    }
}
