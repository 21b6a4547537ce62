//! Running an engine on host tensors, or on the caller's GPU memory and stream.

use crate::engine::Engine;
use crate::error::{Error, report};
use crate::pointers::{borrow, create, nth, write_struct};
use crate::tensor::{Checked, Tensor};
use anyhow::{Context as _, Result, bail};
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::{Mutex, MutexGuard, TryLockError};
use truexec_engine::{DType, ErrorKind, StateOptions, StatefulContext};
use truexec_onnx::dtype_to_code;
use truexec_serve::{c_string, release, shape_to_c};

/// The memory of one inference at a time.
pub struct Context(Mutex<State>);

struct State {
    context: Kind,
    /// Those of the latest run or preparation, if it succeeded.
    outputs: Option<Vec<Output>>,
    /// The same at the sizes that the last inference gave them. The caller still has the others, to enqueue with.
    live_outputs: Option<Vec<Output>>,
}

impl Context {
    fn new(context: Kind) -> Self {
        Self(Mutex::new(State { context, outputs: None, live_outputs: None }))
    }
}

impl State {
    /// The caller keeps them until its call ends, since its arguments may point into them.
    fn take_outputs(&mut self) -> impl Sized + use<> {
        (self.outputs.take(), self.live_outputs.take())
    }
}

enum Kind {
    Plain(Box<truexec_engine::Context>),
    Stateful(Box<StatefulContext>),
}

impl Kind {
    fn plain(&mut self) -> Result<&mut truexec_engine::Context> {
        match self {
            Self::Plain(context) => Ok(context),
            Self::Stateful(_) => {
                bail!(ErrorKind::BadCall.error("a stateful context takes only host tensors"))
            }
        }
    }
}

/// What the [`Tensor`] of an output points into.
struct Output {
    name: CString,
    dtype: DType,
    shape: Vec<i64>,
    bytes: usize,
    /// Words, so that the elements are aligned whatever their type. `None` after a preparation.
    data: Option<Vec<u64>>,
}

impl Output {
    fn of_layout(layout: &truexec_engine::OutputLayout) -> Self {
        Self::new(&layout.name, layout.dtype, &layout.shape, None)
    }

    fn new(name: &str, dtype: DType, shape: &[usize], data: Option<&[u8]>) -> Self {
        let bytes = shape.iter().product::<usize>() * dtype.size();
        let aligned = |data: &[u8]| {
            let mut words = vec![0u64; data.len().div_ceil(size_of::<u64>())];
            // SAFETY: the words hold at least that many bytes.
            unsafe { words.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(data.as_ptr(), data.len()) };
            words
        };
        Self { name: c_string(name), dtype, shape: shape_to_c(shape), bytes, data: data.map(aligned) }
    }

    fn view(&self) -> Tensor {
        Tensor {
            struct_size: 0,
            name: self.name.as_ptr(),
            dtype: dtype_to_code(self.dtype) as i32,
            rank: self.shape.len() as i32,
            shape: self.shape.as_ptr(),
            data: self.data.as_ref().map_or(std::ptr::null_mut(), |words| words.as_ptr().cast_mut().cast()),
            bytes: self.bytes,
        }
    }
}

unsafe fn lock<'a>(context: *mut Context) -> Result<MutexGuard<'a, State>> {
    // SAFETY: the header asks for valid pointers.
    let why = match unsafe { borrow(context, "context") }?.0.try_lock() {
        Ok(state) => return Ok(state),
        Err(TryLockError::WouldBlock) => "the context is in another call; give each thread its own",
        Err(TryLockError::Poisoned(_)) => "an earlier call broke the context; make a new one",
    };
    bail!(ErrorKind::BadCall.error(why))
}

/// Makes a context, which shares the weights of `engine`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_context_create(
    engine: *const Engine,
    context: *mut *mut Context,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe {
        create(context, "context", || {
            Ok(Context::new(Kind::Plain(borrow(engine, "engine")?.opened.engine.context()?.into())))
        })
    })
}

/// Gives the bytes of GPU memory that `truexec_context_create_in` needs, for any shapes of the range.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_engine_get_context_bytes(
    engine: *const Engine,
    bytes: *mut usize,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe {
        borrow(bytes, "bytes")?;
        bytes.write(borrow(engine, "engine")?.opened.engine.context_bytes());
        Ok(())
    })
}

/// Makes a context in the caller's `memory` on the engine's GPU, which is aligned to 256 bytes and outlives it.
///
/// Nothing in that memory outlasts an inference, so contexts that never run at once may share it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_context_create_in(
    engine: *const Engine,
    memory: *mut c_void,
    bytes: usize,
    context: *mut *mut Context,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers, and for memory that outlives the context.
    report(|| unsafe {
        create(context, "context", || {
            let context = borrow(engine, "engine")?.opened.engine.context_in(memory.addr() as u64, bytes)?;
            Ok(Context::new(Kind::Plain(context.into())))
        })
    })
}

/// Makes a context that feeds outputs back to inputs on the device. `truexec_context_run` neither takes nor gives those.
///
/// `pairs` is `INPUT=OUTPUT,...`, or NULL to find them by the graph's structure and names. A cache has room for
/// `capacity` positions, or for 2048 if that is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_context_create_stateful(
    engine: *const Engine,
    pairs: *const c_char,
    capacity: usize,
    context: *mut *mut Context,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe {
        create(context, "context", || {
            let mut options = StateOptions::default();
            options.capacity = (capacity > 0).then_some(capacity);
            if !pairs.is_null() {
                options.set_pairs(&CStr::from_ptr(pairs).to_string_lossy())?;
            }
            let context = borrow(engine, "engine")?.opened.engine.stateful_context(&options)?;
            Ok(Context::new(Kind::Stateful(context.into())))
        })
    })
}

/// Empties a stateful context's caches and zeroes its other states, as before its first run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_context_reset(context: *mut Context) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| match &mut unsafe { lock(context) }?.context {
        Kind::Stateful(context) => context.reset(),
        Kind::Plain(_) => bail!(
            ErrorKind::BadCall
                .error("the context has no state; make it with truexec_context_create_stateful")
        ),
    })
}

/// Runs one inference on host tensors, in any order. `truexec_context_get_output` then gives the outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_context_run(
    context: *mut Context,
    inputs: *const Tensor,
    input_count: usize,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe {
        let mut state = lock(context)?;
        let _earlier = state.take_outputs();
        let inputs = Checked::all(inputs, input_count, "inputs")?.into_iter().map(|input| input.on_host());
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let outputs = match &mut state.context {
            Kind::Plain(context) => context.run(&inputs)?,
            Kind::Stateful(context) => context.run(&inputs)?,
        };
        let outputs = outputs
            .iter()
            .map(|(name, tensor)| Output::new(name, tensor.dtype(), tensor.shape(), Some(tensor.bytes())));
        state.outputs = Some(outputs.collect());
        Ok(())
    })
}

/// Makes the context ready for inputs of these shapes, whose `data` may be NULL.
///
/// `truexec_context_get_output` then gives the outputs that `truexec_context_enqueue` needs memory for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_context_prepare(
    context: *mut Context,
    inputs: *const Tensor,
    input_count: usize,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe {
        let mut state = lock(context)?;
        let _earlier = state.take_outputs();
        let inputs = Checked::all(inputs, input_count, "inputs")?;
        let layouts =
            state.context.plain()?.prepare(&inputs.iter().map(Checked::on_device).collect::<Vec<_>>())?;
        state.outputs = Some(layouts.iter().map(Output::of_layout).collect());
        Ok(())
    })
}

/// Fills in `tensor` for the output at `index`, in the model's order.
///
/// What it points to is the context's, until the next run or preparation. After a preparation `data` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_context_get_output(
    context: *mut Context,
    index: usize,
    tensor: *mut Tensor,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe {
        let state = lock(context)?;
        let lacking = || ErrorKind::BadCall.error("the context has no outputs; run or prepare it first");
        let outputs = state.live_outputs.as_ref().or(state.outputs.as_ref()).with_context(lacking)?;
        write_struct(tensor, "tensor", nth(outputs, index, "output")?.view())
    })
}

/// Queues one inference on `stream`, a `cudaStream_t` or `CUstream`, and returns at once.
///
/// The stream and the tensors' data must be of the engine's GPU, and stay valid until the inference is done.
/// No output may overlap another tensor. At a prepared shape, addresses that are multiples of 16 are worked on in
/// place from their second use on. At other shapes of a range, the tensors are copied within the GPU.
/// With a CPU segment they are copied to the host and back, and the call waits for the inference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_context_enqueue(
    context: *mut Context,
    stream: *mut c_void,
    inputs: *const Tensor,
    input_count: usize,
    outputs: *const Tensor,
    output_count: usize,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers, and for what `enqueue` needs.
    report(|| unsafe {
        let sides =
            [Checked::all(inputs, input_count, "inputs")?, Checked::all(outputs, output_count, "outputs")?];
        let [inputs, outputs] =
            sides.each_ref().map(|side| side.iter().map(Checked::on_device).collect::<Vec<_>>());
        let mut state = lock(context)?;
        let _earlier = state.live_outputs.take();
        state.context.plain()?.enqueue(stream.addr(), &inputs, &outputs)
    })
}

/// Waits for all that `truexec_context_enqueue` queued, and fails if an index was out of range.
///
/// A size that the data decides and nothing bounds may outgrow its memory. The error is then
/// `TRUEXEC_ERROR_KIND_CAPACITY_EXCEEDED`: prepare again for the larger bounds, and queue the inference once more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_context_synchronize(context: *mut Context) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe { lock(context) }?.context.plain()?.synchronize())
}

/// Like `truexec_context_synchronize`, for a model whose data decides the sizes of its outputs.
///
/// A preparation gives the bounds of such outputs, which `truexec_context_enqueue` takes. From this call until the next
/// that runs, prepares, enqueues or reads shapes, `truexec_context_get_output` gives their sizes in the last inference.
/// Each lies dense at the start of its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_context_read_output_shapes(context: *mut Context) -> *mut Error {
    report(|| {
        // SAFETY: the header asks for valid pointers.
        let mut state = unsafe { lock(context) }?;
        state.live_outputs =
            Some(state.context.plain()?.output_layouts()?.iter().map(Output::of_layout).collect());
        Ok(())
    })
}

/// Waits for what it has queued, and frees `context`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_context_free(context: *mut Context) {
    // SAFETY: the header asks for valid pointers.
    unsafe { release(context) }
}
