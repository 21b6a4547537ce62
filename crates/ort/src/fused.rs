//! A node that stands for a partition, and runs its engine. Any number of runs may be in it at once.

use crate::api::*;
use crate::memory::{Value, buffer_of};
use crate::recipe::Recipe;
use anyhow::{Context, Result};
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};
use truexec_engine::{DType, Engine, Tensor};
use truexec_onnx::{Node, dtype_from_code};
use truexec_serve::{Buffer, Copier, Input, Request, Runner, Service, shape_to_c};

#[repr(C)]
pub struct Fused {
    base: OrtNodeComputeInfo,
    /// It has the names of the inputs and outputs, in the runtime's order.
    node: Node,
    log: Log,
    stage: Mutex<Stage>,
    /// As many as have ever run at once.
    idle: Mutex<Vec<Runner>>,
}

pub enum Stage {
    /// The engine is built for the first inputs that come.
    Waiting(Box<Recipe>),
    Built(Arc<Service>),
}

impl From<Engine> for Stage {
    fn from(engine: Engine) -> Self {
        Self::Built(Arc::new(Service::new(engine)))
    }
}

impl Fused {
    pub fn new(node: Node, stage: Stage, log: Log) -> Self {
        let base = OrtNodeComputeInfo { version: VERSION, create_state, compute, release_state };
        Self { base, node, log, stage: Mutex::new(stage), idle: Mutex::default() }
    }

    unsafe fn run(&self, context: *mut OrtKernelContext) -> Result<()> {
        let input = |(index, name): (usize, &String)| {
            // SAFETY: the caller vouches for the context, which holds the node's inputs.
            let value = unsafe { Value::new(query(|value| KernelContext_GetInput(context, index, value))?) }?;
            let dtype =
                dtype_from_code(value.type_code).with_context(|| format!("`{name}` is not numbers"))?;
            Ok(Input { name: name.clone(), dtype, shape: value.shape, buffer: value.buffer })
        };
        let inputs = self.node.inputs.iter().enumerate().map(input).collect::<Result<Vec<_>>>()?;
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let spare = idle().pop();
        let mut runner = spare.map_or_else(|| Runner::new(self.service(&inputs)?), Ok)?;
        let outcome = runner.run(&mut Call { context, inputs, outputs: &self.node.outputs });
        idle().push(runner);
        outcome
    }

    /// Other runs wait while the first builds the engine. If that fails, the next tries with its own inputs.
    fn service(&self, inputs: &[Input]) -> Result<Arc<Service>> {
        let mut stage = self.stage.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            match &*stage {
                Stage::Built(service) => return Ok(service.clone()),
                Stage::Waiting(recipe) => *stage = recipe.build(on_host(inputs)?, self.log)?.into(),
            }
        }
    }
}

fn on_host(inputs: &[Input]) -> Result<Vec<(String, Tensor)>> {
    let mut copier = Copier::default();
    let copy = |Input { name, dtype, shape, buffer }: &Input| {
        // SAFETY: the runtime keeps a run's inputs until it ends.
        Ok((name.clone(), Tensor::from_bytes(*dtype, shape.clone(), unsafe { copier.gather(&[*buffer]) }?)?))
    };
    inputs.iter().map(copy).collect()
}

/// One run of the node.
struct Call<'a> {
    context: *mut OrtKernelContext,
    inputs: Vec<Input>,
    outputs: &'a [String],
}

// SAFETY: the runtime keeps a run's tensors until it ends, and gives a fused node's outputs memory of their own.
unsafe impl Request for Call<'_> {
    fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    fn output(&mut self, name: &str, _: DType, shape: &[usize]) -> Result<Option<Buffer>> {
        let Some(index) = self.outputs.iter().position(|output| output == name) else { return Ok(None) };
        let sizes = shape_to_c(shape);
        // SAFETY: the context is that of this run.
        unsafe {
            let value = query(|value| {
                KernelContext_GetOutput(self.context, index, sizes.as_ptr(), sizes.len(), value)
            })?;
            (!value.is_null()).then(|| buffer_of(value)).transpose()
        }
    }
}

/// All state is in the node itself.
extern "C" fn create_state(_: *mut OrtNodeComputeInfo, _: *mut c_void, _: *mut *mut c_void) -> Status {
    std::ptr::null_mut()
}

extern "C" fn release_state(_: *mut OrtNodeComputeInfo, _: *mut c_void) {}

unsafe extern "C" fn compute(
    this: *mut OrtNodeComputeInfo,
    _: *mut c_void,
    context: *mut OrtKernelContext,
) -> Status {
    // SAFETY: `this` is a fused node, and the context is that of a run of it.
    report(|| unsafe { (*this.cast::<Fused>()).run(context) })
}
