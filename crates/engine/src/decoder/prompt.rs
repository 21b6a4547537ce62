//! Lays out the prompts of a batch, and makes the inputs that go with them.
//!
//! Prompts are padded to one of a few lengths, so that they share plans. Nothing before a token depends on what follows
//! it, and the steps overwrite what the padding leaves in the cache.

use crate::specialization::Values;
use crate::state::pairs::Kind;
use crate::state::roles::{Input, Role};
use crate::state::wiring::{LENGTH, Stateful};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use truexec_import::nested_nodes;
use truexec_tensor::{DType, Dims, Tensor};

/// The input of a prompt's graph that has the position of each sample's last token.
pub const LAST: &str = "last position";
/// So few tokens are not padded: they take a step's kernels.
const MAX_UNPADDED: usize = 4;

/// The prompts of one generation.
pub struct Prompts<'a> {
    model: &'a Stateful,
    ids: Vec<Vec<i64>>,
    /// The inputs that are passed on as they are.
    given: Values,
    /// The length of the longest.
    pub length: usize,
    /// GroupQueryAttention wants shorter prompts to end early, and any other attention to start late.
    pads_right: bool,
}

/// The inputs of one generation's plans.
pub struct Feeds {
    /// The tokens of the longest prompt.
    pub length: usize,
    /// Those of the first pass, padding included.
    pub width: usize,
    /// Whether the last position of that pass is padding in any sample.
    pub ends_in_padding: bool,
    pub prompt: Values,
    pub step: Values,
}

impl<'a> Prompts<'a> {
    /// `values` has the ids, and may have a mask that says which of them are padding.
    pub fn new(model: &'a Stateful, mut values: Values) -> Result<Self> {
        let mut take = |role| model.input(role).and_then(|input| values.remove_entry(&input.info.name));
        let tokens =
            model.input(Role::Tokens).context("the model has no input `input_ids` to take tokens")?;
        let (name, ids) =
            take(Role::Tokens).with_context(|| format!("no data was given for `{}`", tokens.info.name))?;
        let (&[batch @ (1..), width @ (1..)], mask) = (ids.shape(), take(Role::Mask)) else {
            bail!("`{name}` must be batch x tokens and not empty, but it is {}", Dims(ids.shape()));
        };
        if let Some((own, mask)) = &mask {
            ensure!(
                mask.shape() == ids.shape(),
                "`{own}` must have the shape of `{name}`, {}",
                Dims(ids.shape())
            );
        }
        let counts = |&at: &usize| mask.as_ref().is_none_or(|(_, mask)| mask.get(at).to_f64() != 0.0);
        let row = |sample| {
            (sample * width..(sample + 1) * width).filter(counts).map(|at| ids.get(at).to_int() as i64)
        };
        let ids = (0..batch).map(|sample| row(sample).collect_vec()).collect_vec();
        ensure!(ids.iter().all(|ids| !ids.is_empty()), "the mask leaves a prompt no token");
        for Input { info, role } in &model.inputs {
            let is_made = *role != Role::Given && values.contains_key(&info.name);
            ensure!(!is_made, "`{}` follows from the prompt; leave it out", info.name);
        }

        let nodes = nested_nodes(&model.source.model.graph.nodes);
        let pads_right = nodes.iter().any(|(_, node)| node.op_type == "GroupQueryAttention");
        let length = ids.iter().map(Vec::len).max().unwrap_or(0);
        let prompts = Self { model, ids, given: values, length, pads_right };
        let has_positions = model.input(Role::Positions).is_some_and(|input| input.rank() == 2);
        ensure!(
            prompts.ids.iter().map(Vec::len).all_equal()
                || prompts.may_pad() && model.input(Role::Mask).is_some() && (pads_right || has_positions),
            "prompts of different lengths need a model with `attention_mask` and `position_ids`; give one at a time"
        );
        Ok(prompts)
    }

    /// Whether padding leaves no trace: it would in a recurrent state, where the model is told its lengths, and in
    /// scales that are taken from all tokens.
    fn may_pad(&self) -> bool {
        let is_plain = |input: &Input| match input.role {
            Role::Tokens | Role::Mask => input.fixed(1).is_none(),
            role => !matches!(role, Role::Start | Role::Total | Role::Last),
        };
        let nodes = nested_nodes(&self.model.source.model.graph.nodes);
        self.model.inputs.iter().all(is_plain)
            && !nodes.iter().any(|(_, node)| node.op_type.starts_with("DynamicQuantize"))
            && self.model.pairs.iter().all(|pair| matches!(pair.kind, Kind::Cache(_) | Kind::Encoder(_)))
    }

    /// The tokens that the first pass takes: at most a quarter more than there are, and 16 at least.
    pub fn padded_length(&self) -> usize {
        let unit = (self.length.next_power_of_two() / 8).max(16);
        if self.may_pad() && self.length > MAX_UNPADDED {
            self.length.next_multiple_of(unit)
        } else {
            self.length
        }
    }

    /// All inputs, for a first pass over `width` tokens.
    pub fn feeds(&self, width: usize, capacity: usize) -> Feeds {
        Feeds {
            length: self.length,
            width,
            ends_in_padding: (0..self.ids.len()).any(|sample| self.token(sample, width - 1).is_none()),
            prompt: self.first_inputs(width, capacity),
            step: self.step_inputs(capacity),
        }
    }

    /// The inputs of the pass over `width` tokens.
    pub fn first_inputs(&self, width: usize, capacity: usize) -> Values {
        let fill = |input: &Input| match input.role {
            Role::Tokens => self.filled(input, width, |sample, at| {
                self.token(sample, at).map_or(0, |at| self.ids[sample][at])
            }),
            Role::Mask => {
                let width = if self.model.has_cache() { width } else { capacity };
                self.filled(input, width, |sample, at| self.token(sample, at).is_some().into())
            }
            Role::Positions => {
                self.filled(input, width, |sample, at| self.token(sample, at).unwrap_or(0) as i64)
            }
            Role::Total => self.filled(input, 1, |_, _| width as i64),
            Role::Last => self.filled(input, 1, |_, _| width as i64 - 1),
            _ => self.filled(input, 1, |_, _| 0),
        };
        let last = |sample: usize| (self.start(sample) + self.ids[sample].len() - 1) as i64;
        let mut values = self.inputs(0, fill);
        values
            .insert(LAST.into(), Tensor::from_fn(DType::I64, [self.ids.len()], |sample| last(sample).into()));
        values
    }

    /// The inputs of the first step. The step's graph counts on from them, and has its own tokens.
    fn step_inputs(&self, capacity: usize) -> Values {
        let cached = |sample: usize| self.ids[sample].len() as i64;
        self.inputs(self.length, |input| match input.role {
            Role::Mask => self.filled(input, capacity, |sample, at| {
                (at >= self.length || self.token(sample, at).is_some()).into()
            }),
            Role::Positions | Role::Start | Role::Last => self.filled(input, 1, |sample, _| cached(sample)),
            Role::Total => self.filled(input, 1, |sample, _| cached(sample) + 1),
            _ => self.filled(input, 1, |_, _| 1),
        })
    }

    fn inputs(&self, length: usize, fill: impl Fn(&Input) -> Tensor) -> Values {
        let made = self.model.inputs.iter().filter(|input| input.role != Role::Given);
        let mut values = self.given.clone();
        values.extend(made.map(|input| (input.info.name.clone(), fill(input))));
        values.insert(LENGTH.into(), Tensor::scalar(DType::I64, length as i64));
        values
    }

    fn filled(&self, input: &Input, width: usize, number: impl Fn(usize, usize) -> i64) -> Tensor {
        input.filled(self.ids.len(), width, |sample, at| number(sample.min(self.ids.len() - 1), at))
    }

    fn start(&self, sample: usize) -> usize {
        if self.pads_right { 0 } else { self.length - self.ids[sample].len() }
    }

    /// Which token of its prompt a sample has at a position of the cache, unless that is padding.
    fn token(&self, sample: usize, position: usize) -> Option<usize> {
        position.checked_sub(self.start(sample)).filter(|&token| token < self.ids[sample].len())
    }
}
