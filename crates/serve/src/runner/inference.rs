//! One inference: gathers the inputs of its requests, runs the engine, and scatters the outputs.

use super::staging::Staging;
use super::{Input, Request, Times};
use crate::memory::Window;
use crate::service::batch_size;
use crate::{Buffer, Copier, Service};
use anyhow::{Result, ensure};
use itertools::{Itertools, izip};
use std::time::Instant;
use truexec_engine::{Context, DType, DeviceTensor, ErrorKind, OutputLayout, Shapes, Tensor};

pub struct Inference<'a, R> {
    pub service: &'a Service,
    pub context: &'a mut Context,
    pub copier: &'a mut Copier,
    /// All have the same inputs, whose types and byte counts have been checked.
    pub requests: &'a mut [R],
    /// The shapes of each request.
    pub own: &'a [Shapes],
    /// The shapes that the engine runs at.
    pub run: &'a Shapes,
    pub times: &'a mut Times,
}

/// An input or an output of the whole inference.
struct Whole<'a> {
    name: &'a str,
    dtype: DType,
    shape: &'a [usize],
    buffer: Buffer,
}

impl<'a> Whole<'a> {
    fn of(layout: &'a OutputLayout, buffer: Buffer) -> Self {
        Self { name: &layout.name, dtype: layout.dtype, shape: &layout.shape, buffer }
    }

    fn on_device(&self) -> DeviceTensor<'_> {
        DeviceTensor::new(self.name, self.dtype, self.shape, self.buffer.address)
    }

    fn window(&self, first_sample: usize) -> Window<'_> {
        Window { buffer: self.buffer, shape: self.shape, first_sample }
    }
}

impl<'a, R: Request> Inference<'a, R> {
    pub fn on_host(&mut self) -> Result<Vec<Result<()>>> {
        self.follow_callers()?;
        let mut inputs = Vec::new();
        for (name, shape) in &self.run.0 {
            let dtype = input(&self.requests[0], name).dtype;
            let mut bytes = vec![0; byte_count(dtype, shape)];
            let gathered = self.gather(&Whole { name, dtype, shape, buffer: Buffer::of_mut(&mut bytes) });
            self.copier.wait().and(gathered)?;
            inputs.push((name, Tensor::from_bytes(dtype, shape.clone(), bytes)?));
        }
        self.times.compute = Instant::now();
        let tensors = self.context.run(&inputs);
        self.times.outputs = Instant::now();
        let tensors = tensors?;
        let outputs = tensors.iter().map(|(name, tensor)| Whole {
            name,
            dtype: tensor.dtype(),
            shape: tensor.shape(),
            buffer: Buffer::of(tensor.bytes()),
        });
        let outcomes = self.scatter(&outputs.collect_vec());
        self.copier.wait().map(|()| outcomes)
    }

    pub fn on_gpu(&mut self, staging: &mut Staging) -> Result<Vec<Result<()>>> {
        loop {
            return match self.try_on_gpu(staging) {
                Err(error) if ErrorKind::of(&error) == ErrorKind::CapacityExceeded => continue,
                // Sizes that break what the plan assumed need the host. A request that is at fault fails there too.
                Err(error)
                    if ErrorKind::of(&error) == ErrorKind::BadInput
                        && self.service.engine.depends_on_values() =>
                {
                    self.on_host()
                }
                outcomes => outcomes,
            };
        }
    }

    fn try_on_gpu(&mut self, staging: &mut Staging) -> Result<Vec<Result<()>>> {
        // Shapes that the engine refuses take no memory.
        let unplaced = |(name, shape): (&'a String, &'a Vec<usize>)| {
            DeviceTensor::new(name, input(&self.requests[0], name).dtype, shape, 0)
        };
        let mut layouts = self.context.prepare(&self.run.0.iter().map(unplaced).collect_vec())?;
        let (gpu, is_whole) = (staging.ordinal(), self.own == std::slice::from_ref(self.run));
        let inputs = self.inputs_on_gpu(staging, is_whole)?;

        // A request gives memory once, so it is not asked while the inference may have to be repeated.
        let has_counts = self.service.engine.depends_on_values();
        let (mut buffers, mut copies, is_direct) = (Vec::new(), Vec::new(), is_whole && !has_counts);
        for layout in &layouts {
            let OutputLayout { name, dtype, shape, .. } = layout;
            let callers = if is_direct {
                output(&mut self.requests[0], self.copier, name, *dtype, shape)?
            } else {
                None
            };
            let buffer = match callers {
                Some(buffer) if buffer.gpu == Some(gpu) => buffer,
                _ => staging.output(name, layout.bytes())?,
            };
            copies.extend(callers.filter(|&callers| callers != buffer).map(|callers| (callers, buffer)));
            buffers.push(buffer);
        }
        self.compute(gpu, &inputs, &placed(&layouts, &buffers))?;
        if has_counts {
            layouts = self.context.output_layouts()?;
        }
        if !is_direct {
            return Ok(self.scatter(&placed(&layouts, &buffers)));
        }
        // SAFETY: the buffers are valid and of one size, and the runner waits before they go.
        Ok(vec![copies.into_iter().try_for_each(|(to, from)| unsafe { self.copier.copy(to, from) })])
    }

    fn compute(&mut self, gpu: usize, inputs: &[Whole], outputs: &[Whole]) -> Result<()> {
        let [sources, targets] =
            [inputs, outputs].map(|side| side.iter().map(Whole::on_device).collect_vec());
        self.times.compute = Instant::now();
        let stream = self.copier.stream(gpu)?.as_raw().addr();
        // SAFETY: the buffers are this GPU's and of these sizes, and the runner waits before they go.
        let ran = unsafe { self.context.enqueue(stream, &sources, &targets) }
            .and_then(|()| self.context.synchronize());
        self.times.outputs = Instant::now();
        ran
    }

    fn inputs_on_gpu(&mut self, staging: &mut Staging, is_whole: bool) -> Result<Vec<Whole<'a>>> {
        let gpu = Some(staging.ordinal());
        // The first use of the copier settles its GPU, and an input may lie on another.
        self.copier.stream(staging.ordinal())?;
        self.follow_callers()?;
        let mut inputs = Vec::new();
        for (name, shape) in &self.run.0 {
            let &Input { dtype, buffer, .. } = input(&self.requests[0], name);
            let mut whole = Whole { name, dtype, shape, buffer };
            if !is_whole || buffer.gpu != gpu {
                whole.buffer = staging.input(name, byte_count(dtype, shape), !is_whole, self.copier)?;
                self.gather(&whole)?;
            }
            inputs.push(whole);
        }
        Ok(inputs)
    }

    fn follow_callers(&mut self) -> Result<()> {
        self.requests
            .iter()
            .flat_map(R::inputs)
            .try_for_each(|input| self.copier.follow_users_of(input.buffer))
    }

    fn gather(&mut self, whole: &Whole) -> Result<()> {
        for (request, first_sample) in izip!(self.requests.iter(), first_samples(self.own)) {
            let Input { shape, buffer, .. } = input(request, whole.name);
            let from = Window { buffer: *buffer, shape, first_sample: 0 };
            // SAFETY: the request vouches for its buffer, and callers wait before either side goes.
            unsafe { self.copier.copy_corner(whole.window(first_sample), from, shape, whole.dtype.size()) }?;
        }
        Ok(())
    }

    fn scatter(&mut self, outputs: &[Whole]) -> Vec<Result<()>> {
        let answer = |(request, own, first_sample): (&mut R, &Shapes, usize)| {
            for (position, whole) in outputs.iter().enumerate() {
                let shape = &self.service.own_shape(own, self.run, position, whole.shape);
                let Some(buffer) = output(request, self.copier, whole.name, whole.dtype, shape)? else {
                    continue;
                };
                let to = Window { buffer, shape, first_sample: 0 };
                // SAFETY: as in `gather`.
                unsafe {
                    self.copier.copy_corner(to, whole.window(first_sample), shape, whole.dtype.size())
                }?;
            }
            Ok(())
        };
        izip!(self.requests.iter_mut(), self.own, first_samples(self.own)).map(answer).collect()
    }
}

fn placed<'a>(layouts: &'a [OutputLayout], buffers: &[Buffer]) -> Vec<Whole<'a>> {
    izip!(layouts, buffers).map(|(layout, &buffer)| Whole::of(layout, buffer)).collect()
}

/// Where in the batch the samples of each request start.
fn first_samples(own: &[Shapes]) -> impl Iterator<Item = usize> {
    own.iter().scan(0, |next, shapes| Some(std::mem::replace(next, *next + batch_size(shapes).unwrap_or(0))))
}

fn byte_count(dtype: DType, shape: &[usize]) -> usize {
    shape.iter().product::<usize>() * dtype.size()
}

fn input<'r>(request: &'r impl Request, name: &str) -> &'r Input {
    request.inputs().iter().find(|input| input.name == name).expect("a group's requests have the same inputs")
}

fn output(
    request: &mut impl Request,
    copier: &mut Copier,
    name: &str,
    dtype: DType,
    shape: &[usize],
) -> Result<Option<Buffer>> {
    let (buffer, needed) = (request.output(name, dtype, shape)?, byte_count(dtype, shape));
    ensure!(buffer.is_none_or(|buffer| buffer.bytes == needed), "the output `{name}` needs {needed} bytes");
    buffer.into_iter().try_for_each(|buffer| copier.follow_users_of(buffer))?;
    Ok(buffer)
}
