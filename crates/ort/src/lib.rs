//! Internal to truexec: the plugin execution provider for ONNX Runtime.
//!
//! The runtime makes a `factory` once, and from it a `provider` for each session. That claims the
//! `partition`s of the graph that truexec can build, and each becomes a `fused` node with an engine.
//! No panic leaves a function that the runtime calls.

mod api;
mod ep_context;
mod factory;
mod fused;
mod graph;
mod memory;
mod partition;
mod provider;
mod recipe;

use anyhow::ensure;
use api::{OrtApiBase, OrtEpFactory, OrtLogger, Status, release, report};
use factory::Factory;
use std::ffi::{CStr, c_char};

/// What programs list among their `providers`.
const NAME: &CStr = c"TruexecExecutionProvider";

#[unsafe(no_mangle)]
unsafe extern "C" fn CreateEpFactories(
    _registered_name: *const c_char,
    base: *const OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *mut OrtEpFactory,
    room: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: the runtime gives its API, and an array with that much room.
    report(|| unsafe {
        api::initialize(&*base)?;
        ensure!(room > 0, "there is no room for a factory");
        (*factories, *count) = (Box::into_raw(Box::new(Factory::new())).cast(), 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ReleaseEpFactory(factory: *mut OrtEpFactory) -> Status {
    // SAFETY: it came from `CreateEpFactories`.
    unsafe { release(factory.cast::<Factory>()) };
    std::ptr::null_mut()
}
