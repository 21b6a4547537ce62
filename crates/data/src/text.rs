//! Lines of text as token ids, with the mask, segments and positions that go with them.

use anyhow::{Context, Result, anyhow, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use itertools::Itertools;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;
use tokenizers::{
    DecodeOptions, EncodeOptions, Encoding, Override, PaddingParams, PaddingStrategy, TruncationParams,
};
use truexec_error::{ErrorKind, OrKind};
use truexec_import::is_mask;
use truexec_onnx::ValueInfo;
use truexec_quant::{DataSet, Part, Samples};
use truexec_tensor::{DType, Tensor};

/// What vocabularies call their padding, if the file does not set one.
const PAD_TOKENS: [&str; 4] = ["[PAD]", "<pad>", "<|pad|>", "<|endoftext|>"];

/// Hugging Face's `tokenizer.json`.
#[derive(Clone)]
pub struct Tokenizer(Arc<tokenizers::Tokenizer>);

impl Tokenizer {
    /// Reads the file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let parsed =
            read_whole(&path).and_then(|json| tokenizers::from_str(&json).map_err(|error| anyhow!(error)));
        let context = || format!("cannot load {} as a tokenizer.json", path.as_ref().display());
        Ok(Self(Arc::new(parsed.with_context(context).or_kind(ErrorKind::BadInput)?)))
    }

    /// The ids of `text`, with the special tokens that the file adds, and neither cut nor padded.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encoding(text, Override::Off, Override::Off)?.ids().into())
    }

    /// The text that `ids` stand for.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.0.decode(ids, &DecodeOptions::default()).map_err(|error| anyhow!(error))
    }

    fn encoding(
        &self,
        text: &str,
        truncation: Override<TruncationParams>,
        padding: Override<PaddingParams>,
    ) -> Result<Encoding> {
        let options = EncodeOptions::default().with_truncation(truncation).with_padding(padding);
        let encodings = self.0.encode(text, &options).wait().map_err(|error| anyhow!(error))?;
        encodings.into_iter().next().context("the tokenizer gave nothing")
    }

    /// A line as the model's inputs. It is padded only if the model takes one `length`.
    fn part(&self, name: String, line: &str, inputs: &[Input], length: Option<usize>) -> Result<Part> {
        let limit = length.or(self.0.get_truncation().map(|own| own.max_length));
        let truncation = limit.map_or(Override::Off, |max_length| {
            let mut own = self.0.get_truncation().cloned().unwrap_or_default();
            own.max_length = max_length;
            own.into()
        });
        let padding = length.map_or(Override::Off, |length| self.padding_to(length).into());
        let encoding = self.encoding(line, truncation, padding)?;
        let tensor = |Input { name, dtype, role }: &Input| {
            let value = |at: usize| match role {
                Role::Ids => i64::from(encoding.ids()[at]),
                Role::Mask => encoding.attention_mask().map_or(1, |mask| mask[at].into()),
                Role::Segments => encoding.type_ids().map_or(0, |segments| segments[at].into()),
                Role::Positions => at as i64,
            };
            (name.clone(), Tensor::from_fn(*dtype, [1, encoding.len()], |at| value(at).into()))
        };
        let mut part = Part::new(name, inputs.iter().map(tensor).collect());
        if let Some(limit) = limit.filter(|&limit| limit == encoding.len())
            && self.encode(line)?.len() > limit
        {
            part.notes.push(format!("lines of over {limit} tokens were cut short"));
        }
        Ok(part)
    }

    fn padding_to(&self, length: usize) -> PaddingParams {
        let mut padding = self.0.get_padding().cloned().unwrap_or_default();
        if self.0.get_padding().is_none() {
            padding.pad_id = PAD_TOKENS.iter().find_map(|token| self.0.token_to_id(token)).unwrap_or(0);
        }
        (padding.strategy, padding.pad_to_multiple_of) = (PaddingStrategy::Fixed(length), None);
        padding
    }
}

/// A file's text, in UTF-8 or with any byte-order mark.
fn open(path: &Path) -> Result<impl BufRead + use<>> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    Ok(BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file)))
}

pub fn read_whole(path: impl AsRef<Path>) -> Result<String> {
    let mut text = String::new();
    open(path.as_ref())?.read_to_string(&mut text)?;
    Ok(text)
}

/// What an input of a language model holds. Only its name tells.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Ids,
    Mask,
    Segments,
    Positions,
}

struct Input {
    name: String,
    dtype: DType,
    role: Role,
}

fn roles(inputs: &[ValueInfo]) -> Result<Vec<Input>> {
    let role = |input: &ValueInfo| {
        let name = input.name.to_lowercase();
        let role = match () {
            () if is_mask(&name) => Role::Mask,
            () if name.contains("type") || name.contains("segment") => Role::Segments,
            () if name.contains("position") => Role::Positions,
            () => Role::Ids,
        };
        let is_matrix = input.shape.as_ref().is_none_or(|dims| dims.len() == 2);
        let dtype =
            input.dtype.filter(|dtype| is_matrix && (role != Role::Ids || dtype.integer_range().is_some()));
        let unfit = || format!("text cannot give the input `{}`; save samples as .npz files", input.name);
        anyhow::Ok(Input { name: input.name.clone(), dtype: dtype.with_context(unfit)?, role })
    };
    let roles: Vec<_> = inputs.iter().map(role).try_collect()?;
    if roles.iter().filter(|input| input.role == Role::Ids).count() != 1 {
        let names = inputs.iter().map(|input| &input.name).join("`, `");
        bail!(
            "text gives one input of ids, and its mask, token types and positions, but the model takes `{names}`"
        );
    }
    Ok(roles)
}

pub fn data_set(file: &str, tokenizer: &Tokenizer) -> DataSet {
    let (file, tokenizer) = (file.to_owned(), tokenizer.clone());
    DataSet::new(move |graph| {
        let inputs = roles(&graph.inputs).or_kind(ErrorKind::BadInput)?;
        let length = graph.inputs.iter().find_map(|input| input.shape.as_ref()?.get(1)?.size());
        let mut lines = lines(&file)?.peekable();
        if lines.peek().is_none() {
            bail!(ErrorKind::BadInput.error(format!("{file} has no text; put a sample on each line")));
        }
        let tokenizer = tokenizer.clone();
        let parts =
            lines.map(move |line| line.and_then(|(name, text)| tokenizer.part(name, &text, &inputs, length)));
        Ok(Samples::from_parts(&graph.inputs, parts))
    })
}

/// The lines that are not blank, each after its name: `FILE:3`.
fn lines(file: &str) -> Result<impl Iterator<Item = Result<(String, String)>> + use<>> {
    let (source, file) = (open(Path::new(file))?, file.to_owned());
    // A carriage return alone ends a line too, as some spreadsheets save it.
    let at_returns = |line: String| line.split('\r').map(String::from).collect_vec();
    let numbered = (1..).zip(source.lines().map_ok(at_returns).flatten_ok());
    Ok(numbered.filter(|(_, line)| !line.as_ref().is_ok_and(|line| line.trim().is_empty())).map(
        move |(number, line)| {
            let line = line.ok().filter(|line| !line.contains('\0'));
            let text = line.with_context(|| {
                format!("line {number} of {file} is not UTF-8 text; save the file as UTF-8")
            })?;
            Ok((format!("{file}:{number}"), text))
        },
    ))
}
