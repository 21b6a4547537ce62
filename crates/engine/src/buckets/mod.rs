//! Run-time sizes: the few plans that between them serve every batch and length of a range, so that no request waits
//! for a compiler.
//!
//! A bucket is a plan at some bounds, whose kernels read the request's sizes from device memory. A request takes the
//! first that holds it. Sequences are packed, so one ladder of token counts serves all pairs of batch and length.

mod ladder;
mod symbols;

use crate::compiled::plan;
use crate::source::Source;
use crate::specialization::{Recipe, Values};
use crate::{Device, Shapes, skipping};
use anyhow::{Result, anyhow, ensure};
use itertools::{Itertools, iproduct};
use symbols::{Symbols, set, size_in};
use truexec_import::{BrokenAssumption, Imported, Liveness, NoRule, Symbol};
use truexec_plan::{NearMiss, Packing};
use truexec_tensor::Tensor;

pub const UNBOUNDED: &str =
    "shapes that are not prepared are planned at their first use, since no max is given";

/// So many sizes of each symbol are tried against what the import assumed.
const MAX_TRIED_SIZES: usize = 1024;

/// What tells a bucket from a plan for one set of shapes.
#[derive(Clone)]
pub struct Bucket {
    pub packing: Option<Packing>,
    /// Those that it is tuned at.
    pub typical: Shapes,
}

/// How a range is served.
#[derive(Default)]
pub struct Coverage {
    /// The smallest comes first.
    pub buckets: Vec<Recipe>,
    /// Which shapes compile at their first use, and why, if any do.
    pub compiling: Option<String>,
}

impl Bucket {
    /// Whether a request of these `shapes` is within `bounds`, and within the tokens.
    pub fn holds(&self, bounds: &Shapes, shapes: &Shapes, source: &Source) -> bool {
        let has_room = |packing: &Packing| {
            let leader = &shapes.0[&source.model.graph.inputs[packing.input].name];
            leader[0] * leader[1] <= packing.tokens
        };
        bounds.holds(shapes) && self.packing.as_ref().is_none_or(has_room)
    }

    /// The input that gives a plan with these symbols its typical sizes.
    pub fn typical_extents(&self, live: &Liveness) -> Result<(String, Tensor)> {
        let extents = live.symbols.iter().map(|symbol| size_in(&self.typical, symbol) as i64).collect_vec();
        Ok((Liveness::EXTENTS.into(), Tensor::new([extents.len()], extents)?))
    }
}

impl Coverage {
    /// That of the range of `source`, which is built for the `opt` shapes with these bound `values`.
    pub fn of(source: &Source, device: &Device, opt: &Shapes, values: &Values) -> Result<Self> {
        if source.range.is_one_point() {
            return Ok(Self::default());
        }
        if source.range.is_unbounded() {
            return Ok(Self { buckets: Vec::new(), compiling: Some(UNBOUNDED.into()) });
        }
        if source.options.pad_to_prepared {
            let compiling = "shapes that cannot be padded to a prepared one compile at their first use";
            return Ok(Self { buckets: Vec::new(), compiling: Some(compiling.into()) });
        }
        let planner = Planner { source, values, opt };
        let (symbols, imported) = match planner.live_import() {
            Ok(found) => found,
            Err(error) => {
                let reason =
                    error.downcast_ref::<NoRule>().map_or_else(|| format!("{error:#}"), NoRule::to_string);
                let compiling =
                    format!("shapes that are not prepared are planned at their first use, since {reason}");
                return Ok(Self { buckets: Vec::new(), compiling: Some(compiling) });
            }
        };
        let is_tuned = device.backend.architecture().is_some() && !source.options.skips_tuning;
        let buckets = match planner.packing(&symbols, &imported, device)? {
            Some(packing) => planner.by_tokens(&symbols, &packing, is_tuned),
            None => planner.by_sizes(&symbols, is_tuned)?,
        };
        Ok(Self { buckets, compiling: planner.excluded_sizes(&imported.live) })
    }
}

struct Planner<'a> {
    source: &'a Source,
    values: &'a Values,
    opt: &'a Shapes,
}

impl Planner<'_> {
    fn max(&self) -> &Shapes {
        &self.source.range.max
    }

    fn recipe(&self, symbols: &Symbols, bounds: &Shapes, bucket: Option<Bucket>) -> Recipe {
        let mut bindings = self.source.bindings(bounds, self.values);
        bindings.live = symbols.up_to(bounds);
        Recipe { bindings, resumes: None, bucket }
    }

    /// The model at its max shapes, with every size live that varies.
    fn live_import(&self) -> Result<(Symbols, Imported)> {
        let import = |symbols: Symbols| {
            if let Some(input) = symbols.image() {
                return Err(anyhow!("two sizes of `{input}` vary besides its batch"));
            }
            let imported = self.source.import_recipe(&self.recipe(&symbols, self.max(), None))?;
            ensure!(imported.tail.is_none(), "the model has a CPU segment");
            Ok((symbols, imported))
        };
        // Exporters give one size several names, and the nodes show whether they can differ.
        let [named, merged] = [true, false]
            .map(|by_name| Symbols::of(&self.source.model.graph.inputs, &self.source.range, by_name));
        if named == merged {
            return import(named);
        }
        let differ = |(named, imported): &(Symbols, Imported)| {
            let mut split = named.all().filter(|symbol| merged.all().all(|whole| whole.axes != symbol.axes));
            split.any(|symbol| {
                imported.live.resolve(&self.with_size(self.max(), symbol, symbol.max - 1).0).is_ok()
            })
        };
        import(named).ok().filter(differ).map_or_else(|| import(merged.clone()), Ok)
    }

    fn with_size(&self, shapes: &Shapes, symbol: &Symbol, size: usize) -> Shapes {
        let mut shapes = shapes.clone();
        set(&mut shapes, symbol, size);
        shapes
    }

    /// How the max shapes are packed, if that leaves no notable work on padded sequences.
    fn packing(&self, symbols: &Symbols, imported: &Imported, device: &Device) -> Result<Option<Packing>> {
        let (inputs, options) = (&self.source.model.graph.inputs, &self.source.options);
        let Some(leader) = symbols.sequences() else { return Ok(None) };
        let packing = match options.skips_padding {
            true => self.masked_packing(self.max())?,
            false => inputs.iter().position(|input| input.name == leader).map(|input| Packing {
                input,
                tokens: self.max().0[leader][..2].iter().product(),
                padding: None,
            }),
        };
        let mut options = options.clone();
        (options.packing, options.has_dense_ports) = (packing, true);
        let near_misses = plan(&imported.graph, &options, device.backend.architecture())?.near_misses;
        Ok(options.packing.filter(|_| near_misses.iter().all(|miss| miss.outcome != NearMiss::NOT_PACKED)))
    }

    /// What skips the padding at these `bounds`, if that is asked for. The proof takes a graph without live sizes.
    fn masked_packing(&self, bounds: &Shapes) -> Result<Option<Packing>> {
        let Self { source, values, .. } = *self;
        match source.options.skips_padding {
            true => {
                skipping::packing(source, &source.bindings(bounds, values), &source.import(bounds, values)?)
            }
            false => Ok(None),
        }
    }

    fn by_tokens(&self, symbols: &Symbols, packing: &Packing, is_tuned: bool) -> Vec<Recipe> {
        let leader = &self.source.model.graph.inputs[packing.input].name;
        let [min, opt, max] = [&self.source.range.min, self.opt, self.max()].map(|shapes| &shapes.0[leader]);
        let recipe = |tokens: usize| {
            let bounds = symbols.sized(self.max(), tokens / min[1].max(1), tokens / min[0].max(1));
            let &[max_batch, max_length, ..] = &bounds.0[leader][..] else { unreachable!("it has two axes") };
            let batch = tokens.div_ceil(opt[1].max(max[1].div_ceil(2))).clamp(min[0], max_batch).max(1);
            let typical = symbols.sized(&bounds, batch, (tokens / batch).min(max_length));
            let packing = Some(Packing { tokens: tokens.min(max_batch * max_length), ..packing.clone() });
            self.recipe(symbols, &bounds, Some(Bucket { packing, typical }))
        };
        ladder::tokens(min[0] * min[1], packing.tokens, is_tuned).into_iter().map(recipe).collect()
    }

    fn by_sizes(&self, symbols: &Symbols, is_tuned: bool) -> Result<Vec<Recipe>> {
        let ends = |symbols: &[Symbol]| {
            let [min, max] = [|symbol: &Symbol| symbol.min, |symbol: &Symbol| symbol.max]
                .map(|end| symbols.iter().map(end).max());
            (min.unwrap_or(1), max.unwrap_or(1))
        };
        let ((min_batch, max_batch), (min_length, max_length)) =
            (ends(&symbols.batches), ends(&symbols.lengths));
        let lengths = ladder::lengths(min_length, max_length);
        let batches = ladder::batches(min_batch, max_batch, is_tuned, lengths.len() > 1);
        let recipe = |(length, batch)| {
            let bounds = symbols.sized(self.max(), batch, length);
            let bucket = Bucket { packing: self.masked_packing(&bounds)?, typical: bounds.clone() };
            Ok(self.recipe(symbols, &bounds, Some(bucket)))
        };
        iproduct!(lengths, batches).map(recipe).collect()
    }

    /// The sizes that break what the import assumed, such as that a length is even, in words.
    fn excluded_sizes(&self, live: &Liveness) -> Option<String> {
        const SHOWN: usize = 6;
        let of_symbol = |symbol: &Symbol| {
            let sizes = (symbol.min..=symbol.max).take(MAX_TRIED_SIZES).chain([symbol.max]).dedup();
            let broken = |size| Some((size, live.resolve(&self.with_size(self.opt, symbol, size).0).err()?));
            let (sizes, errors): (Vec<_>, Vec<_>) = sizes.filter_map(broken).take(SHOWN + 1).unzip();
            let node = &errors.first()?.downcast_ref::<BrokenAssumption>()?.node;
            let (listed, more) =
                (sizes.iter().take(SHOWN).join(", "), if sizes.len() > SHOWN { " and others" } else { "" });
            Some(format!("where `{}` is {listed}{more}, for node `{node}`", symbol.name))
        };
        let excluded = live.symbols.iter().filter_map(of_symbol).join("; and ");
        (!excluded.is_empty())
            .then(|| format!("shapes compile at their first use, or are refused, {excluded}"))
    }
}
