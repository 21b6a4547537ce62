//! Building, loading, saving and describing engines.

use crate::error::{Error, report};
use crate::pointers::{self, borrow, create, nth, write_struct};
use anyhow::{Context, Result};
use std::ffi::{CString, c_char};
use std::ptr::null;
use std::sync::OnceLock;
use truexec_engine::{ErrorKind, Shapes};
use truexec_onnx::dtype_to_code;
use truexec_serve::{Opened, Settings, c_string, release, shape_to_c, slice_from_c, text_from_c};

/// A model compiled for a device.
pub struct Engine {
    pub(crate) opened: Opened,
    device: CString,
    notes: CString,
    inputs: Vec<OwnedPort>,
    /// Working out their shapes takes a moment, so it waits for someone who asks.
    outputs: OnceLock<Vec<OwnedPort>>,
}

/// What an engine is. Its strings live as long as the engine.
#[repr(C)]
pub struct Description {
    /// `sizeof(truexec_description)`.
    pub struct_size: usize,
    /// The number of its inputs.
    pub input_count: usize,
    /// The number of its outputs.
    pub output_count: usize,
    /// The CUDA ordinal of its GPU, or -1 on the CPU.
    pub gpu: i32,
    /// Its device in words, such as `cuda:0 (NVIDIA H200)`.
    pub device: *const c_char,
    /// What the user should be told, a line each, such as why the CPU was taken. It may be empty.
    pub notes: *const c_char,
}

/// An input or an output of an engine. Its name and its shapes live as long as the engine.
#[repr(C)]
pub struct Port {
    /// `sizeof(truexec_port)`.
    pub struct_size: usize,
    /// The model's name for it.
    pub name: *const c_char,
    /// A `truexec_dtype`. With a CPU segment or a bound input, an output's is the one that the model declares, if any.
    pub dtype: i32,
    /// The number of its axes, or -1 for an output where only a run can tell.
    pub rank: i32,
    /// The size of each axis, with -1 where it varies.
    pub shape: *const i64,
    /// The least sizes that an input may have. NULL for an output, like the next two.
    pub min_shape: *const i64,
    /// The sizes that the engine was built for.
    pub opt_shape: *const i64,
    /// The greatest sizes.
    pub max_shape: *const i64,
}

/// What a [`Port`] points into.
struct OwnedPort {
    name: CString,
    dtype: i32,
    shape: Option<Vec<i64>>,
    min_opt_max: Option<[Vec<i64>; 3]>,
}

impl OwnedPort {
    fn new(port: &truexec_serve::Port, min_opt_max: Option<[&Shapes; 3]>) -> Self {
        Self {
            name: c_string(&port.name),
            dtype: port.dtype.map_or(0, dtype_to_code) as i32,
            shape: port.shape.as_deref().map(shape_to_c),
            min_opt_max: min_opt_max.map(|all| all.map(|shapes| shape_to_c(&shapes.0[&port.name]))),
        }
    }

    fn view(&self) -> Port {
        let [min_shape, opt_shape, max_shape] =
            self.min_opt_max.as_ref().map_or([null(); 3], |all| all.each_ref().map(Vec::as_ptr));
        Port {
            struct_size: 0,
            name: self.name.as_ptr(),
            dtype: self.dtype,
            rank: self.shape.as_ref().map_or(-1, |shape| shape.len() as i32),
            shape: self.shape.as_ref().map_or(null(), Vec::as_ptr),
            min_shape,
            opt_shape,
            max_shape,
        }
    }
}

impl Engine {
    fn new(opened: Opened) -> Self {
        let engine = &opened.engine;
        let (min, max) = engine.shape_range();
        let min_opt_max = engine.prepared_shapes().next().map(|opt| [min, opt, max]);
        let inputs = truexec_serve::Port::inputs(engine);
        Self {
            device: c_string(engine.device().to_string()),
            notes: c_string(opened.notes.iter().map(|note| format!("{note}\n")).collect::<String>()),
            inputs: inputs.iter().map(|port| OwnedPort::new(port, min_opt_max)).collect(),
            outputs: OnceLock::new(),
            opened,
        }
    }

    fn outputs(&self) -> Result<&[OwnedPort]> {
        if let Some(outputs) = self.outputs.get() {
            return Ok(outputs);
        }
        let ports = truexec_serve::Port::outputs(&self.opened.engine)?;
        Ok(self.outputs.get_or_init(|| ports.iter().map(|port| OwnedPort::new(port, None)).collect()))
    }
}

unsafe fn settings(options: *const *const c_char, count: usize) -> Result<Settings> {
    let mut settings = Settings::default();
    // SAFETY: the header asks for valid pointers.
    for &option in unsafe { slice_from_c(options, count, "`options`") }? {
        // SAFETY: as above.
        let option = unsafe { text_from_c(option, "an option") }?;
        let malformed = || ErrorKind::BadOption.error(format!("write the option `{option}` like NAME=VALUE"));
        let (name, value) = option.split_once('=').with_context(malformed)?;
        settings.set(name, value)?;
    }
    Ok(settings)
}

/// Builds the ONNX file at `path`, as `truexec build` does.
///
/// Each option is `NAME=VALUE`, with a name of that command's: `device=cuda:1`, `precision=fp16`,
/// `max_shapes=x:8x384`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_engine_build(
    path: *const c_char,
    options: *const *const c_char,
    option_count: usize,
    engine: *mut *mut Engine,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe {
        create(engine, "engine", || {
            settings(options, option_count)?.build(pointers::path(path)?).map(Engine::new)
        })
    })
}

/// Loads the engine's file at `path`. The only option is `device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_engine_load(
    path: *const c_char,
    options: *const *const c_char,
    option_count: usize,
    engine: *mut *mut Engine,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe {
        create(engine, "engine", || {
            settings(options, option_count)?.load(pointers::path(path)?).map(Engine::new)
        })
    })
}

/// Writes the engine's file, or leaves what was at `path`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_engine_save(engine: *const Engine, path: *const c_char) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe { borrow(engine, "engine")?.opened.save(pointers::path(path)?) })
}

/// Fills in `description`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_engine_describe(
    engine: *const Engine,
    description: *mut Description,
) -> *mut Error {
    report(|| {
        // SAFETY: the header asks for valid pointers.
        let Engine { opened, device, notes, inputs, .. } = unsafe { borrow(engine, "engine") }?;
        let value = Description {
            struct_size: 0,
            input_count: inputs.len(),
            output_count: opened.engine.outputs().len(),
            gpu: opened.engine.summary().device.index.map_or(-1, |index| index as i32),
            device: device.as_ptr(),
            notes: notes.as_ptr(),
        };
        // SAFETY: as above.
        unsafe { write_struct(description, "description", value) }
    })
}

/// Fills in `port` for the input at `index`, in the model's order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_engine_get_input(
    engine: *const Engine,
    index: usize,
    port: *mut Port,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe {
        write_struct(port, "port", nth(&borrow(engine, "engine")?.inputs, index, "input")?.view())
    })
}

/// Fills in `port` for the output at `index`, in the model's order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_engine_get_output(
    engine: *const Engine,
    index: usize,
    port: *mut Port,
) -> *mut Error {
    // SAFETY: the header asks for valid pointers.
    report(|| unsafe {
        write_struct(port, "port", nth(borrow(engine, "engine")?.outputs()?, index, "output")?.view())
    })
}

/// Frees `engine`, which may be NULL. Its contexts stay good.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_engine_free(engine: *mut Engine) {
    // SAFETY: the header asks for valid pointers.
    unsafe { release(engine) }
}
