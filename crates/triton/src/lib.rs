//! Internal to truexec: the backend for Triton Inference Server.
//!
//! A model has an engine on each device that it runs on, and each of its instances a runner. No panic leaves an
//! entry point, and each request that is handed over is answered and released once.

#![allow(clippy::missing_safety_doc, reason = "the entry points have the contracts of tritonbackend.h")]

mod api;
mod config;
mod instance;
mod model;
mod request;

use anyhow::Result;
use api::*;
use config::Config;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use truexec_engine::DeviceChoice;
use truexec_serve::{release, slice_from_c};

/// Builds or loads the model's engine, and completes its configuration.
#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInitialize(model: *mut Model) -> Status {
    // SAFETY: the model is live. Its configuration is ours to delete, and the backend's is not.
    report(|| unsafe {
        let message = query(|config| TRITONBACKEND_ModelConfig(model, CONFIG_VERSION, config))?;
        let json = read_json(message);
        check(TRITONSERVER_MessageDelete(message))?;
        let backend = query(|backend| TRITONBACKEND_ModelBackend(model, backend))?;
        let backend_config = read_json(query(|config| TRITONBACKEND_BackendConfig(backend, config))?)?;
        let completes = query(|completes| TRITONBACKEND_ModelAutoCompleteConfig(model, completes))?;
        let mut config = Config::new(json?, completes, &backend_config);

        let folder = CStr::from_ptr(query(|folder| TRITONBACKEND_ModelRepository(model, &mut 0, folder))?);
        let version = query(|version| TRITONBACKEND_ModelVersion(model, version))?;
        let folder = Path::new(OsStr::from_bytes(folder.to_bytes())).join(version.to_string());
        let state = model::Model::open(&mut config, &folder)?;
        if completes {
            set_config(model, &config.to_json())?;
        }
        check(TRITONBACKEND_ModelSetState(model, Box::into_raw(Box::new(state)).cast()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelFinalize(model: *mut Model) -> Status {
    // SAFETY: the state is null or what was set, and no instance is left.
    report(|| unsafe {
        query(|state| TRITONBACKEND_ModelState(model, state))
            .map(|state| release::<model::Model>(state.cast()))
    })
}

/// Makes a runner on the instance's device.
#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInstanceInitialize(instance: *mut Instance) -> Status {
    // SAFETY: the instance is live, and its model was initialized.
    report(|| unsafe {
        let model = query(|model| TRITONBACKEND_ModelInstanceModel(instance, model))?;
        let model = &*query(|state| TRITONBACKEND_ModelState(model, state))?.cast::<model::Model>();
        let device = match query(|kind| TRITONBACKEND_ModelInstanceKind(instance, kind))? {
            KIND_CPU => DeviceChoice::Cpu,
            KIND_GPU => {
                DeviceChoice::Cuda(query(|id| TRITONBACKEND_ModelInstanceDeviceId(instance, id))?.try_into()?)
            }
            _ => DeviceChoice::Auto,
        };
        let state = instance::Instance::new(instance, model, device)?;
        check(TRITONBACKEND_ModelInstanceSetState(instance, Box::into_raw(Box::new(state)).cast()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInstanceFinalize(instance: *mut Instance) -> Status {
    // SAFETY: the state is null or what was set, and no request is running.
    report(|| unsafe {
        query(|state| TRITONBACKEND_ModelInstanceState(instance, state))
            .map(|state| release::<instance::Instance>(state.cast()))
    })
}

/// Answers a batch of requests. An error means that none of them was taken.
#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInstanceExecute(
    instance: *mut Instance,
    requests: *const *mut Request,
    count: u32,
) -> Status {
    // SAFETY: the instance was initialized, and Triton gives it one batch at a time.
    report(|| unsafe {
        let state =
            query(|state| TRITONBACKEND_ModelInstanceState(instance, state))?.cast::<instance::Instance>();
        (*state).execute(slice_from_c(requests, count as usize, "the batch")?);
        Ok(())
    })
}

unsafe fn read_json(message: *mut Message) -> Result<serde_json::Value> {
    let mut bytes = 0;
    // SAFETY: the text lives as long as the message.
    unsafe {
        let start = query(|start| TRITONSERVER_MessageSerializeToJson(message, start, &mut bytes))?;
        Ok(serde_json::from_slice(std::slice::from_raw_parts(start, bytes))?)
    }
}

unsafe fn set_config(model: *mut Model, json: &str) -> Result<()> {
    // SAFETY: the text and the message are copied.
    unsafe {
        let message =
            query(|message| TRITONSERVER_MessageNewFromSerializedJson(message, json.as_ptr(), json.len()))?;
        check(TRITONBACKEND_ModelSetConfig(model, CONFIG_VERSION, message))
            .and(check(TRITONSERVER_MessageDelete(message)))
    }
}
