//! A model's configuration: what it asks for, and what the engine adds to it.
//!
//! What the user wrote is checked against the engine and kept. Only what is missing is filled in.

use crate::api::Type;
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use truexec_engine::{DeviceChoice, ErrorKind};
use truexec_serve::{Port, Settings, shape_to_c};

/// The options that name files, which may be given from the version's folder.
const FILE_OPTIONS: [&str; 4] = ["calib", "inputs", "functions", "labels"];
const SCHEDULERS: [&str; 3] = ["dynamic_batching", "sequence_batching", "ensemble_scheduling"];

pub struct Config {
    json: Value,
    /// Whether the server lets backends complete configurations.
    completes: bool,
    /// The server's `default-max-batch-size`.
    default_batch: Option<usize>,
}

impl Config {
    pub fn new(json: Value, completes: bool, backend_config: &Value) -> Self {
        let default_batch = number(&backend_config["cmdline"]["default-max-batch-size"]);
        Self { json, completes, default_batch: default_batch.and_then(|size| size.try_into().ok()) }
    }

    pub fn to_json(&self) -> String {
        self.json.to_string()
    }

    pub fn name(&self) -> &str {
        self.json["name"].as_str().unwrap_or_default()
    }

    /// `None` if requests have no batch axis of Triton's.
    pub fn max_batch(&self) -> Option<usize> {
        number(&self.json["max_batch_size"]).filter(|&size| size > 0).map(|size| size as usize)
    }

    /// Whether it is for the backend to say if the model takes batches. Dims that were written would change meaning.
    pub fn leaves_batching_open(&self) -> bool {
        let lists_nothing = self.list("input").is_empty() && self.list("output").is_empty();
        self.completes && self.max_batch().is_none() && lists_nothing
    }

    /// The batch that an ONNX file is built for, if its parameters give none.
    pub fn wanted_batch(&self) -> Option<usize> {
        self.max_batch().or(self.default_batch.filter(|&size| size > 0 && self.leaves_batching_open()))
    }

    pub fn set_max_batch(&mut self, size: usize) {
        self.json["max_batch_size"] = size.into();
    }

    /// The device of the first instance.
    pub fn first_device(&self) -> DeviceChoice {
        let group = &self.json["instance_group"][0];
        match (group["kind"].as_str(), number(&group["gpus"][0])) {
            (Some("KIND_CPU"), _) => DeviceChoice::Cpu,
            (Some("KIND_GPU"), Some(gpu)) => DeviceChoice::Cuda(gpu as usize),
            _ => DeviceChoice::Auto,
        }
    }

    /// The model's file in the version's `folder`.
    pub fn file(&self, folder: &Path) -> Result<PathBuf> {
        let named = self.json["default_model_filename"].as_str().filter(|name| !name.is_empty());
        let names = named.map_or(vec!["model.engine", "model.onnx"], |name| vec![name]);
        let found = names.iter().map(|name| folder.join(name)).filter(|path| path.exists()).collect_vec();
        let refusal = |why: String| ErrorKind::BadOption.error(format!("{} has {why}", folder.display()));
        ensure!(
            found.len() < 2,
            refusal(format!("both {}; choose with default_model_filename", names.join(" and ")))
        );
        found.into_iter().next().with_context(|| refusal(format!("no {}", names.join(" or "))))
    }

    /// The parameters, but for Triton's own.
    pub fn settings(&self, folder: &Path) -> Result<Settings> {
        let mut settings = Settings::default();
        let parameters = self.json["parameters"].as_object().into_iter().flatten();
        for (name, parameter) in parameters.filter(|(name, _)| !name.starts_with("TRITON_")) {
            let value = parameter["string_value"].as_str().unwrap_or_default();
            let anchored = |file: &str| match folder.join(file.trim()) {
                path if path.exists() => path.display().to_string(),
                _ => file.into(),
            };
            match FILE_OPTIONS.contains(&name.as_str()) {
                true => settings.set(name, &value.split(';').map(anchored).join(";"))?,
                false => settings.set(name, value)?,
            }
        }
        Ok(settings)
    }

    /// Checks the inputs and outputs that are listed, and adds the others and dynamic batching.
    pub fn complete(&mut self, inputs: &[Port], outputs: &[Port]) -> Result<()> {
        self.complete_list("input", inputs)?;
        self.complete_list("output", outputs)?;
        let has_scheduler = SCHEDULERS.iter().any(|key| self.json.get(key).is_some());
        if self.completes && self.max_batch() > Some(1) && !has_scheduler {
            self.json["dynamic_batching"] = json!({});
        }
        Ok(())
    }

    fn list(&self, role: &str) -> &[Value] {
        self.json[role].as_array().map_or(&[], Vec::as_slice)
    }

    fn complete_list(&mut self, role: &str, ports: &[Port]) -> Result<()> {
        let mut entries = self.list(role).to_vec();
        // Outputs that are left out of a list are not wanted.
        if role == "input" || entries.is_empty() {
            let missing = ports
                .iter()
                .filter(|port| entries.iter().all(|entry| entry["name"] != port.name))
                .collect_vec();
            ensure!(
                self.completes || missing.is_empty(),
                ErrorKind::BadOption
                    .error(format!("the configuration lacks the {role} `{}`", missing[0].name))
            );
            entries.extend(missing.into_iter().map(|port| self.new_entry(role, port)));
        }
        for entry in &mut entries {
            let name = entry["name"].as_str().unwrap_or_default().to_owned();
            let port = ports.iter().find(|port| port.name == name).with_context(|| {
                let names = ports.iter().map(|port| &port.name).join("`, `");
                ErrorKind::BadOption.error(format!("the model has no {role} `{name}`; it has `{names}`"))
            })?;
            self.complete_entry(entry, port)
                .with_context(|| format!("in the configuration's {role} `{name}`"))?;
        }
        self.json[role] = entries.into();
        Ok(())
    }

    fn new_entry(&self, role: &str, port: &Port) -> Value {
        let mut entry = json!({"name": port.name});
        // Without this, Triton batches only requests of one length.
        if role == "input"
            && self.max_batch().is_some()
            && self.dims(port).is_some_and(|dims| dims.contains(&-1))
        {
            entry["allow_ragged_batch"] = true.into();
        }
        entry
    }

    fn complete_entry(&self, entry: &mut Value, port: &Port) -> Result<()> {
        let refusal = |why: String| ErrorKind::BadOption.error(why);
        let own_type =
            port.dtype.map(|dtype| Type::of(&port.name, dtype)).transpose()?.map(|known| known.name);
        match (entry["data_type"].as_str().filter(|&name| name != "TYPE_INVALID"), own_type) {
            (Some(given), own) => {
                ensure!(
                    own.is_none_or(|own| own == given),
                    refusal(format!("the model has {}, not {given}", own.unwrap_or_default()))
                )
            }
            (None, own) => {
                entry["data_type"] = own
                    .with_context(|| refusal("the model does not declare its type; give data_type".into()))?
                    .into()
            }
        }
        let reshaped = entry.get("reshape").map(|reshape| sizes(&reshape["shape"]));
        match (reshaped.or(Some(sizes(&entry["dims"])).filter(|dims| !dims.is_empty())), self.dims(port)) {
            (Some(given), Some(own)) => {
                let agrees = |(&given, &own): (&i64, &i64)| given == own || given == -1 || own == -1;
                ensure!(
                    given.len() == own.len() && izip!(&given, &own).all(agrees),
                    refusal(format!("the engine has the dims {own:?}, not {given:?}"))
                );
            }
            (Some(_), None) => {}
            // Triton has no tensors without dims.
            (None, Some(own)) if own.is_empty() => {
                (entry["dims"], entry["reshape"]) = (json!([1]), json!({"shape": []}))
            }
            (None, own) => {
                entry["dims"] = own
                    .with_context(|| refusal("the model does not declare its shape; give dims".into()))?
                    .into()
            }
        }
        Ok(())
    }

    /// The shape of `port` without the batch axis, if the configuration has one.
    fn dims(&self, port: &Port) -> Option<Vec<i64>> {
        Some(shape_to_c(port.shape.as_ref()?.get(usize::from(self.max_batch().is_some())..)?))
    }
}

/// Protobuf's JSON writes 64-bit numbers as strings, and Triton turns only some of them back.
fn number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

fn sizes(list: &Value) -> Vec<i64> {
    list.as_array().into_iter().flatten().filter_map(number).collect()
}
