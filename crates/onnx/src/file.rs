//! Loading and saving. A save that fails or is killed leaves the files that were there.

use crate::encode::Encoder;
use crate::external::{MIN_MAPPED_MODEL_BYTES, Sidecars};
use crate::tensors::Storage;
use crate::wire::{Kind, Payloads, Pieces, Truncated};
use crate::{Model, decode, identify};
use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use onnx_protobuf::{ModelProto, TensorProto};
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use truexec_error::{ErrorKind, OrKind};
use truexec_tensor::{SourceFile, Tensor, map_file, write_atomically};

/// Other readers of protobuf refuse a longer message.
const MAX_MESSAGE_BYTES: usize = i32::MAX as usize;

impl Model {
    /// A `Constant` node this large counts as a weight.
    #[doc(hidden)]
    pub const MIN_WEIGHT_BYTES: usize = 1024;

    /// Loads a model and its external data. Weights are mapped, and read only when they are used.
    ///
    /// While they are in use, the files may be removed or replaced by renaming, but not rewritten.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let load = || {
            let (bytes, file) = map_file(path, MIN_MAPPED_MODEL_BYTES)?;
            let mut model = parse(&bytes, Sidecars::beside(path))?;
            model.files.0.push(file);
            anyhow::Ok(model)
        };
        load().with_context(|| format!("cannot load {}", path.display())).or_kind(ErrorKind::BadModel)
    }

    /// The files that it was loaded from.
    #[doc(hidden)]
    pub fn files(&self) -> &[SourceFile] {
        &self.files.0
    }

    /// Parses a model that has no external data. Its weights share `bytes`.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        parse(&bytes.into(), Sidecars::default()).or_kind(ErrorKind::BadModel)
    }

    /// The model as an ONNX file with its weights inline.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(Encoder::default().encode_model(self)?.pieces.concat())
    }

    /// Writes the model. Past 2 GiB this is [`Model::save_with_external_data`].
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let encoded = Encoder::default().encode_model(self)?;
        if encoded.len > MAX_MESSAGE_BYTES {
            return self.save_with_external_data(path);
        }
        write_atomically(path, |file| write_pieces(&encoded, file))
    }

    /// Writes the model, with its weights in a file whose name is the model's followed by `.data`.
    pub fn save_with_external_data(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let name = path.file_name().and_then(|name| name.to_str());
        let name =
            name.with_context(|| format!("cannot write {}: it needs a file name in UTF-8", path.display()))?;
        let sidecar_name = format!("{name}.data");
        let sidecar_path = path.with_file_name(&sidecar_name);
        let mut encoder = Encoder::with_sidecar(sidecar_name);
        let encoded = encoder.encode_model(self)?;
        // Nested, so that neither file is replaced until both are written.
        write_atomically(path, |file| {
            write_pieces(&encoded, file)?;
            write_atomically(&sidecar_path, |file| write_pieces(&encoder.sidecar, file))
        })
    }

    /// Encodes the model without its weights, and returns those apart: the main graph's initializers and
    /// its large `Constant` nodes. [`Model::from_parts`] joins them again.
    #[doc(hidden)]
    pub fn to_parts(&self) -> Result<(Vec<u8>, BTreeMap<String, Tensor>)> {
        let mut model = self.clone();
        model.graph.hoist_constants(Self::MIN_WEIGHT_BYTES);
        let weights = std::mem::take(&mut model.graph.initializers);
        Ok((model.to_bytes()?, weights))
    }

    /// The model that [`Model::to_parts`] took apart.
    #[doc(hidden)]
    pub fn from_parts(
        bytes: impl Into<Bytes>,
        weights: impl IntoIterator<Item = (String, Tensor)>,
    ) -> Result<Self> {
        let mut model = Self::from_bytes(bytes)?;
        model.graph.initializers.extend(weights);
        Ok(model)
    }
}

/// Parses a `TensorProto`, as in the `.pb` files of ONNX's test data, into its name and its value.
pub fn tensor_from_bytes(bytes: impl Into<Bytes>) -> Result<(String, Tensor)> {
    let (mut proto, payloads) = Payloads::parse::<TensorProto>(&bytes.into(), Kind::Tensor)?;
    ensure!(proto.data_type != 0, "the data is not an ONNX tensor: it has no element type");
    let tensor = Storage { payloads, sidecars: Sidecars::default() }.take_native_tensor(&mut proto)?;
    Ok((proto.name, tensor))
}

/// Encodes a tensor as a `TensorProto`.
pub fn tensor_to_bytes(name: &str, tensor: &Tensor) -> Result<Vec<u8>> {
    Ok(Encoder::default().encode_tensor(name, tensor)?.pieces.concat())
}

fn parse(bytes: &Bytes, sidecars: Sidecars) -> Result<Model> {
    let parsed = Payloads::parse::<ModelProto>(bytes, Kind::Model);
    if !parsed.as_ref().is_ok_and(|(proto, _)| proto.graph.is_some())
        && let Some(format) = identify::other_format(bytes)
    {
        return Err(anyhow!("the file is {format}"));
    }
    // Every exporter starts with the IR version, which is field 1.
    let starts_as_model = bytes.first() == Some(&0x08);
    let (proto, payloads) = parsed.map_err(|error| match error.downcast_ref() {
        Some(Truncated { missing_bytes }) if starts_as_model => anyhow!(
            "the file is truncated: it has {} bytes, and at least {missing_bytes} more should follow; \
             download or copy it again",
            bytes.len()
        ),
        _ if starts_as_model => error.context("the file is damaged"),
        _ => error.context("the file is not an ONNX model"),
    })?;
    decode::model(proto, &mut Storage { payloads, sidecars })
}

fn write_pieces(content: &Pieces, file: &mut impl Write) -> Result<()> {
    content.pieces.iter().try_for_each(|piece| file.write_all(piece))?;
    Ok(file.flush()?)
}
