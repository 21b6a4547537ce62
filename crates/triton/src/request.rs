//! A request that Triton has handed over. It is answered and released once, whatever becomes of the batch.

use crate::api::{self, *};
use anyhow::{Context, Result, anyhow};
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use truexec_engine::{DType, ErrorKind};
use truexec_serve::{Buffer, Copier, c_string, shape_from_c, shape_to_c, slice_from_c, text_from_c};

pub struct Request {
    pub raw: *mut api::Request,
    inputs: Vec<truexec_serve::Input>,
    /// The data of inputs that came in several pieces.
    joined: Vec<Vec<u8>>,
    wanted: Vec<String>,
    /// The engine's GPU, where outputs are best put.
    gpu: Option<usize>,
    response: Option<*mut Response>,
    is_answered: bool,
}

impl Request {
    /// Takes over `raw`, which must be live.
    pub unsafe fn new(raw: *mut api::Request, gpu: Option<usize>) -> Self {
        Self {
            raw,
            inputs: Vec::new(),
            joined: Vec::new(),
            wanted: Vec::new(),
            gpu,
            response: None,
            is_answered: false,
        }
    }

    /// Finds its inputs, and the names of the outputs that it wants.
    pub fn read(&mut self, copier: &mut Copier) -> Result<()> {
        // SAFETY: the request is live, and with it its inputs and names.
        unsafe {
            for index in 0..query(|count| TRITONBACKEND_RequestInputCount(self.raw, count))? {
                let input = self.read_input(
                    query(|input| TRITONBACKEND_RequestInputByIndex(self.raw, index, input))?,
                    copier,
                )?;
                self.inputs.push(input);
            }
            for index in 0..query(|count| TRITONBACKEND_RequestOutputCount(self.raw, count))? {
                let name = query(|name| TRITONBACKEND_RequestOutputName(self.raw, index, name))?;
                self.wanted.push(text_from_c(name, "an output's name")?.into());
            }
        }
        Ok(())
    }

    unsafe fn read_input(&mut self, input: *mut Input, copier: &mut Copier) -> Result<truexec_serve::Input> {
        let (mut name, mut code, mut shape, mut rank, mut count) = (null(), 0, null(), 0, 0);
        // SAFETY: the input is live, and so are its name, its shape and its pieces.
        unsafe {
            check(TRITONBACKEND_InputProperties(
                input, &mut name, &mut code, &mut shape, &mut rank, &mut 0, &mut count,
            ))?;
            let name = text_from_c(name, "an input's name")?;
            let known = TYPES.iter().find(|known| known.code == code);
            let dtype = known
                .with_context(|| ErrorKind::BadInput.error(format!("the input `{name}` is not numbers")))?
                .dtype;
            let piece = |index| {
                let (mut bytes, mut memory, mut device) = (0, MEMORY_CPU, 0);
                let start = query(|start| {
                    TRITONBACKEND_InputBuffer(input, index, start, &mut bytes, &mut memory, &mut device)
                })?;
                Ok(buffer(start, bytes as usize, memory, device))
            };
            let buffer = match (0..count).map(piece).collect::<Result<Vec<_>>>()?[..] {
                [whole] => whole,
                ref pieces => Buffer::of(self.joined.push_mut(copier.gather(pieces)?)),
            };
            let shape = shape_from_c(name, slice_from_c(shape, rank as usize, "an input's shape")?)?;
            Ok(truexec_serve::Input { name: name.into(), dtype, shape, buffer })
        }
    }

    /// The size of the first axis of its inputs.
    pub fn samples(&self) -> usize {
        self.inputs.first().and_then(|input| input.shape.first()).copied().unwrap_or(1)
    }

    /// Sends the outputs that were written, or the error.
    pub fn answer(&mut self, outcome: Result<()>) -> Result<()> {
        self.is_answered = true;
        let (response, error) = (self.response()?, report(|| outcome));
        // SAFETY: sending takes the response, and leaves the error ours.
        unsafe {
            let sent = check(TRITONBACKEND_ResponseSend(response, RESPONSE_FINAL, error));
            _ = check(error);
            sent
        }
    }

    fn response(&mut self) -> Result<*mut Response> {
        // SAFETY: the request is live.
        let new = || unsafe { query(|response| TRITONBACKEND_ResponseNew(response, self.raw)) };
        Ok(*self.response.insert(self.response.map_or_else(new, Ok)?))
    }
}

/// What Triton gave, which need not be the kind of memory that was asked for.
fn buffer(start: *mut c_void, bytes: usize, memory: c_int, device: i64) -> Buffer {
    Buffer { address: start as u64, bytes, gpu: (memory == MEMORY_GPU).then_some(device as usize) }
}

// SAFETY: Triton keeps inputs until the request is released, and outputs until the response is sent.
unsafe impl truexec_serve::Request for Request {
    fn inputs(&self) -> &[truexec_serve::Input] {
        &self.inputs
    }

    fn output(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Result<Option<Buffer>> {
        if !self.wanted.iter().any(|wanted| wanted == name) {
            return Ok(None);
        }
        let (response, code, sizes) = (self.response()?, Type::of(name, dtype)?.code, shape_to_c(shape));
        let bytes = shape.iter().product::<usize>() * dtype.size();
        // A request that came on the GPU, as within an ensemble, is likely to go on there.
        let (mut memory, mut device) = match self.gpu {
            Some(gpu) if self.inputs.iter().any(|input| input.buffer.gpu.is_some()) => {
                (MEMORY_GPU, gpu as i64)
            }
            Some(_) => (MEMORY_CPU_PINNED, 0),
            None => (MEMORY_CPU, 0),
        };
        // SAFETY: the response is live, and copies the name and the shape.
        let start = unsafe {
            let (name, rank) = (c_string(name), sizes.len() as u32);
            let output = query(|output| {
                TRITONBACKEND_ResponseOutput(response, output, name.as_ptr(), code, sizes.as_ptr(), rank)
            })?;
            let mut start = null_mut();
            check(TRITONBACKEND_OutputBuffer(output, &mut start, bytes as u64, &mut memory, &mut device))
                .map(|()| start)?
        };
        Ok(Some(buffer(start, bytes, memory, device)))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.is_answered {
            log_failure(
                self.answer(Err(anyhow!("truexec has a bug, please report it: the request was dropped"))),
            );
        }
        // SAFETY: the request is ours, and is not used again.
        log_failure(unsafe { check(TRITONBACKEND_RequestRelease(self.raw, RELEASE_ALL)) });
    }
}

/// For an error that no request can be told of.
pub fn log_failure(outcome: Result<()>) {
    outcome.unwrap_or_else(|error| log(Level::Error, &format!("{error:#}")));
}
