//! `skips_padding`: finds a model's mask of tokens, and has it proved that the masked ones change no output.

use crate::Engine;
use crate::source::Source;
use crate::specialization::Recipe;
use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, izip};
use truexec_error::{ErrorKind, Opt};
use truexec_import::{Bindings, Imported, is_mask};
use truexec_model::padding::ignored_padding;
use truexec_onnx::{Dim, ValueInfo};
use truexec_plan::{Packing, Port};
use truexec_tensor::Tensor;

/// How the graph that `bindings` gave is packed. It has no live sizes. One without any token needs no packing.
pub fn packing(source: &Source, bindings: &Bindings, imported: &Imported) -> Result<Option<Packing>> {
    let checked = |packing: Option<_>| {
        packing
            .iter()
            .try_for_each(|packing| check_one_sequence(source, bindings, imported, packing))
            .map(|()| packing)
    };
    prove(imported).and_then(checked).map_err(|error| {
        let refusal = ErrorKind::UnsupportedModel.error(format!("the padding cannot be skipped: {error:#}"));
        refusal.remedy("build without {}", [Opt::SkipPadding]).into()
    })
}

fn prove(imported: &Imported) -> Result<Option<Packing>> {
    ensure!(!imported.depends_on_data(), "the shapes of the model's outputs depend on the data");
    let graph = &imported.graph;
    let masks =
        graph.inputs.iter().positions(|(name, input)| is_mask(name) && graph[*input].shape.len() == 2);
    let input = match masks.at_most_one() {
        Ok(input) => input.context("the model has no input of two axes with `mask` in its name")?,
        Err(several) => {
            bail!(
                "the model has several masks, {}",
                several.map(|mask| format!("`{}`", graph.inputs[mask].0)).join(" and ")
            )
        }
    };
    let tokens = graph[graph.inputs[input].1].elements();
    (tokens > 0)
        .then(|| Ok(Packing { input, tokens, padding: Some(ignored_padding(graph, input)?) }))
        .transpose()
}

/// Fails if an output that was taken to have the mask's tokens has those of another sequence, which is only as long.
fn check_one_sequence(
    source: &Source,
    bindings: &Bindings,
    imported: &Imported,
    packing: &Packing,
) -> Result<()> {
    let (inputs, has_tokens) =
        (&source.model.graph.inputs, packing.padding.iter().flat_map(|padding| &padding.has_tokens));
    let (mask, bounds) = (&inputs[packing.input], imported.live.output_bounds());
    let grid = &bindings.shapes[&mask.name];
    let length_of = |input: &'_ ValueInfo| input.shape.as_ref().and_then(|dims| dims.get(1).cloned());
    for input in inputs
        .iter()
        .filter(|input| input.name != mask.name && bindings.shapes[&input.name].starts_with(grid))
    {
        let changes_outputs = || {
            let mut other = bindings.clone();
            other.shapes.entry(input.name.clone()).and_modify(|shape| shape[1] += 1);
            let changed = source.import_recipe(&Recipe::exact(other)).map(|other| other.live.output_bounds());
            changed.is_ok_and(|changed| {
                izip!(has_tokens.clone(), &bounds, changed).any(|(&has, old, new)| has && *old != new)
            })
        };
        let is_tied = matches!(length_of(input), Some(Dim::Named(_))) && length_of(input) == length_of(mask);
        // Where the model fixes both lengths, only the names tell.
        let is_a_decoders = input.name.starts_with("decoder_") && !mask.name.starts_with("decoder_");
        ensure!(
            !is_a_decoders && (is_tied || !changes_outputs()),
            "`{}` is a sequence of its own, which `{}` does not mask",
            input.name,
            mask.name
        );
    }
    Ok(())
}

/// A mask to tune with, whose samples fill from a quarter to three quarters of their length.
pub fn typical_mask(Port { dtype, shape, .. }: &Port) -> Tensor {
    let length = |sample: usize| (shape[1] * (2 + sample * 3 % 5)).div_ceil(8);
    Tensor::from_fn(*dtype, &shape[..], |at| (at % shape[1] < length(at / shape[1])).into())
}

impl Engine {
    /// Makes the model's own outputs for `inputs` what an engine gives that skips padding: zero at masked positions.
    ///
    /// `outputs` are those of the whole batch, or those of each of its first samples.
    #[doc(hidden)]
    pub fn zero_masked_tokens(
        &self,
        inputs: &[(String, Tensor)],
        outputs: &mut [Vec<(String, Tensor)>],
    ) -> Result<()> {
        let Some(Packing { input, padding: Some(padding), .. }) = &self.0.prepared[0].packing else {
            return Ok(());
        };
        let Some((_, mask)) = inputs.iter().find(|(name, _)| *name == self.inputs()[*input].name) else {
            return Ok(());
        };
        let has_tokens = |name: &str| {
            izip!(self.outputs(), &padding.has_tokens).any(|(output, &has)| has && output.name == name)
        };
        let length = mask.shape()[1];
        for (sample, own) in outputs.iter_mut().enumerate() {
            for (_, tensor) in own.iter_mut().filter(|(name, tensor)| has_tokens(name) && !tensor.is_empty())
            {
                let Some(axis) = [1, 0].into_iter().find(|&axis| tensor.shape().get(axis) == Some(&length))
                else {
                    continue;
                };
                let (mut bytes, tokens) =
                    (tensor.bytes().to_vec(), tensor.shape()[..=axis].iter().product::<usize>());
                let flags = mask.scalars().skip(sample * length);
                for (token, flag) in bytes.chunks_mut(tensor.bytes().len() / tokens).zip(flags) {
                    if flag.to_f64() == 0.0 {
                        token.fill(0);
                    }
                }
                *tensor = Tensor::from_bytes(tensor.dtype(), tensor.shape(), bytes)?;
            }
        }
        Ok(())
    }
}
