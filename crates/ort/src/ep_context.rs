//! Engines as `EPContext` nodes, which is how ONNX Runtime saves a compiled model.

use crate::NAME;
use crate::api::*;
use anyhow::{Context, Result, bail, ensure};
use std::ffi::{CStr, CString, c_int};
use std::path::{Component, Path, PathBuf};
use truexec_engine::{Device, Engine, EngineFile, ErrorKind};
use truexec_onnx::{Attribute, Node};
use truexec_serve::{Opened, c_string};

const OPERATOR: &CStr = c"EPContext";
const DOMAIN: &CStr = c"com.microsoft";

/// The session's entries `ep.context_*`.
#[derive(Default)]
pub struct ContextOptions {
    pub is_enabled: bool,
    embeds: bool,
    /// The file of the model that has the nodes.
    model_path: Option<PathBuf>,
    name_prefix: String,
}

/// Whether `node` holds an engine of ours.
pub fn holds_engine(node: &Node) -> bool {
    let source = node.string("source").unwrap_or_default();
    [&*node.op_type, &node.domain, source].map(str::as_bytes) == [OPERATOR, DOMAIN, NAME].map(CStr::to_bytes)
}

impl ContextOptions {
    pub fn new(entries: &[(String, String)]) -> Self {
        let get = |key: &str| entries.iter().find(|entry| entry.0 == key).map(|entry| entry.1.as_str());
        Self {
            is_enabled: get("ep.context_enable") == Some("1"),
            embeds: get("ep.context_embed_mode") == Some("1"),
            model_path: get("ep.context_file_path").filter(|path| !path.is_empty()).map(PathBuf::from),
            name_prefix: get("ep.context_node_name_prefix").unwrap_or_default().into(),
        }
    }

    /// The engine of `node`, in a model that was read from `source` unless that is empty.
    pub fn load(&self, node: &Node, source: &Path, device: &Device) -> Result<Engine> {
        let malformed =
            |why: &str| ErrorKind::BadModel.error(format!("the EPContext node `{}` {why}", node.label()));
        match (node.attributes.get("ep_cache_context"), node.int("embed_mode")) {
            (Some(Attribute::String(name)), Some(0)) => {
                let stays_inside =
                    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
                ensure!(stays_inside, malformed("names a file outside the model's folder"));
                let model =
                    Some(source).filter(|path| !path.as_os_str().is_empty()).or(self.model_path.as_deref());
                Ok(Opened::load(&model.with_context(lacks_path)?.with_file_name(name), device)?.engine)
            }
            (Some(Attribute::Tensor(bytes)), _) => {
                Engine::from_file(&EngineFile::from_bytes(bytes.bytes().clone())?, device)
            }
            _ => bail!(malformed("holds no engine")),
        }
    }

    /// A node for the runtime to own, which has `engine` and takes the place of `fused`.
    pub fn save(&self, engine: &Engine, fused: &Node, source: &Path) -> Result<*mut OrtNode> {
        let name = format!("{}{}", self.name_prefix, fused.name);
        let content = if self.embeds {
            let folder = tempfile::tempdir()?;
            engine.save(folder.path().join("engine"))?;
            std::fs::read(folder.path().join("engine"))?
        } else {
            let model = self.model_path.as_deref().unwrap_or(source);
            let stem = model.file_stem().with_context(lacks_path)?;
            let file = format!("{}_{}.engine", stem.display(), name.replace('/', "_"));
            engine.save(model.with_file_name(&file))?;
            file.into_bytes()
        };
        let attributes = [
            text_attribute(c"ep_cache_context", &content)?,
            text_attribute(c"source", NAME.to_bytes())?,
            text_attribute(c"partition_name", name.as_bytes())?,
            text_attribute(c"ep_sdk_version", env!("CARGO_PKG_VERSION").as_bytes())?,
            integer_attribute(c"embed_mode", self.embeds.into())?,
        ];
        create_node(&name, fused, attributes)
    }
}

fn lacks_path() -> truexec_error::Error {
    ErrorKind::BadOption
        .error("an engine's file lies beside its model, and this one has no path; set ep.context_file_path")
}

fn text_attribute(name: &CStr, text: &[u8]) -> Result<*mut OrtOpAttr> {
    let too_long = || {
        ErrorKind::BadOption
            .error("an engine of over 2 GiB cannot be embedded; set ep.context_embed_mode to 0")
    };
    let length = c_int::try_from(text.len()).ok().with_context(too_long)?;
    // SAFETY: the name and the bytes are copied.
    unsafe {
        query(|created| CreateOpAttr(name.as_ptr(), text.as_ptr().cast(), length, attribute::STRING, created))
    }
}

fn integer_attribute(name: &CStr, value: i64) -> Result<*mut OrtOpAttr> {
    // SAFETY: the name and the number are copied.
    unsafe {
        query(|created| CreateOpAttr(name.as_ptr(), (&raw const value).cast(), 1, attribute::INT, created))
    }
}

fn create_node<const COUNT: usize>(
    name: &str,
    wiring: &Node,
    mut attributes: [*mut OrtOpAttr; COUNT],
) -> Result<*mut OrtNode> {
    let names =
        [&wiring.inputs, &wiring.outputs].map(|names| names.iter().map(c_string).collect::<Vec<CString>>());
    let [inputs, outputs] =
        names.each_ref().map(|names| names.iter().map(|name| name.as_ptr()).collect::<Vec<_>>());
    // SAFETY: the strings are copied, and the node takes over the attributes.
    unsafe {
        query(|node| {
            let (operator, domain, name) = (OPERATOR.as_ptr(), DOMAIN.as_ptr(), c_string(name));
            CreateNode(
                operator,
                domain,
                name.as_ptr(),
                inputs.as_ptr(),
                inputs.len(),
                outputs.as_ptr(),
                outputs.len(),
                attributes.as_mut_ptr(),
                COUNT,
                node,
            )
        })
    }
}
