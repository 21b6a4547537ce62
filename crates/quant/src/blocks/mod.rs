//! Weight-only quantization to 4 bits: each matmul's weights become a blocked `DequantizeLinear` of opset 21.

mod rounding;

use crate::{Feed, Runner};
use anyhow::{Result, ensure};
use itertools::{Itertools, izip};
use rounding::{Matrix, Rounded};
use std::collections::{BTreeMap, HashMap, HashSet};
use truexec_error::{ErrorKind, Opt};
use truexec_import::{matches_pattern, nested_nodes};
use truexec_model::{InputShapes, raise_opset};
use truexec_onnx::{ForeignTensor, Model, Node, ValueInfo};
use truexec_tensor::{DType, Tensor};

const OPSET: i64 = 21;
/// ONNX's number for `UINT4`.
const UINT4: i64 = 21;

/// How weights are packed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BlockOptions {
    /// The weights that share a scale: a power of two, and at least 16.
    pub block_size: usize,
    /// If there are any, only matmuls of these names are quantized. `*` stands for any text.
    pub include: Vec<String>,
    /// Those of these names are not.
    pub exclude: Vec<String>,
}

impl Default for BlockOptions {
    fn default() -> Self {
        Self { block_size: 32, include: Vec::new(), exclude: Vec::new() }
    }
}

/// A model with 4-bit weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Packed {
    /// The model.
    pub model: Model,
    /// Each matmul that has weights.
    pub layers: Vec<PackedLayer>,
}

/// What became of one matmul's weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PackedLayer {
    /// The node's name.
    pub name: String,
    /// The number of its weights.
    pub weights: usize,
    /// Why they are left as they are, if they are.
    pub float_because: Option<&'static str>,
    /// Whether its input is divided by activation-aware factors, which its weights were multiplied by.
    pub is_rescaled: bool,
}

/// The mean square of each channel of the matmuls' inputs, by the tensor's name.
#[derive(Clone, Debug, Default)]
pub struct Importance(HashMap<String, Vec<f32>>);

/// A matrix of weights, and the matmuls that read it.
struct Weights {
    name: String,
    /// The summed axis.
    axis: usize,
    layer: PackedLayer,
    /// Its matmul, if it has only one, and that is in the main graph.
    reader: Option<Reader>,
}

#[derive(Clone)]
struct Reader {
    /// The node's position.
    node: usize,
    /// What it multiplies the weights with.
    input: String,
}

impl Importance {
    /// Runs `model` on `samples`, and looks at what its matmuls are given.
    pub fn measure(
        model: &Model,
        samples: impl Iterator<Item = Result<Feed>>,
        runner: &dyn Runner,
    ) -> Result<Self> {
        let readers =
            find_weights(model, &BlockOptions::default()).into_iter().filter_map(|weights| weights.reader);
        let (names, mut probed) = (readers.map(|reader| reader.input).unique().collect_vec(), model.clone());
        if names.is_empty() {
            return Ok(Self::default());
        }
        probed.graph.outputs = names.iter().map(ValueInfo::untyped).collect();
        let (mut session, mut sums) = (runner.load(probed)?, vec![(Vec::<f64>::new(), 0); names.len()]);
        for feed in samples {
            for (name, (squares, rows), tensor) in izip!(&names, &mut sums, session(&feed?)?) {
                squares.resize(tensor.shape().last().copied().unwrap_or(1), 0.0);
                for row in truexec_cpu::cast(&tensor, DType::F32)?.values::<f32>()?.chunks(squares.len()) {
                    izip!(&mut *squares, row).for_each(|(sum, &x)| *sum += f64::from(x).powi(2));
                    *rows += 1;
                }
                let is_finite = squares.iter().all(|sum| sum.is_finite());
                ensure!(
                    is_finite,
                    ErrorKind::BadInput.error(format!("a sample makes `{name}` infinite or NaN"))
                );
            }
        }
        let means = |(squares, rows): (Vec<f64>, usize)| {
            // An input that the samples leave at zero may not always be so.
            let floor = (1e-3 * squares.iter().sum::<f64>() / squares.len() as f64).max(1e-12);
            squares.iter().map(|sum| ((sum + floor) / rows as f64) as f32).collect()
        };
        Ok(Self(names.into_iter().zip(sums.into_iter().map(means)).collect()))
    }

    fn of(&self, weights: &Weights, k: usize) -> Option<&[f32]> {
        self.0.get(&weights.reader.as_ref()?.input).map(Vec::as_slice).filter(|squares| squares.len() == k)
    }
}

/// Packs the weights of `model`. `shapes` are for raising its opset, and leave its sizes as free as they were.
pub fn pack(
    model: &Model,
    shapes: &InputShapes,
    importance: &Importance,
    options: &BlockOptions,
) -> Result<Packed> {
    let (block, mut model) = (options.block_size, model.clone());
    ensure!(
        block >= 16 && block.is_power_of_two(),
        ErrorKind::BadOption
            .error(format!("a block has 16, 32, 64 or more weights, a power of two, and not {block}"))
    );
    raise_opset(&mut model, OPSET, shapes)?;
    let mut all = find_weights(&model, options);
    check_choice(&all, options)?;
    let mut writer = Writer::new(&mut model, block);
    let chosen = all.iter_mut().filter(|weights| weights.layer.float_because.is_none());
    // Matmuls that share an input share its factors, and so can still run as one.
    let input = |weights: &&mut Weights| {
        weights.reader.as_ref().map_or(Err(weights.name.clone()), |reader| Ok(reader.input.clone()))
    };
    let siblings: BTreeMap<_, _> = chosen.into_group_map_by(input).into_iter().collect();
    for siblings in siblings.into_values() {
        writer.pack(siblings, importance)?;
    }
    writer.finish()?;
    Ok(Packed { model, layers: all.into_iter().map(|weights| weights.layer).collect() })
}

/// The summed axis of a matmul's second input.
fn summed_axis(node: &Node) -> Option<usize> {
    let is_plain_gemm = node.is("Gemm") && node.int("transA").unwrap_or(0) == 0;
    (node.is("MatMul") || is_plain_gemm).then(|| usize::from(node.int("transB").unwrap_or(0) != 0))
}

fn find_weights(model: &Model, options: &BlockOptions) -> Vec<Weights> {
    let (graph, nodes) = (&model.graph, nested_nodes(&model.graph.nodes));
    let reads = nodes
        .iter()
        .flat_map(|named| named.1.inputs.iter().enumerate().map(move |(at, name)| (name, (named, at))));
    let readers = reads.into_group_map();
    let weights = |(label, node): &(String, &Node)| {
        let (axis, name) = (summed_axis(node)?, node.inputs.get(1)?);
        let tensor =
            graph.initializers.get(name).filter(|tensor| tensor.shape().len() == 2 && !tensor.is_empty())?;
        matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::Bf16).then_some(())?;
        let is_among = |patterns: &[String]| patterns.iter().any(|pattern| matches_pattern(pattern, label));
        let float_because = match &readers[name] {
            _ if is_among(&options.exclude) => Some("it is excluded"),
            _ if !options.include.is_empty() && !is_among(&options.include) => Some("it is not included"),
            all if all.iter().any(|&((_, other), at)| (summed_axis(other), at) != (Some(axis), 1)) => {
                Some("its weights serve elsewhere too")
            }
            _ if !tensor.shape()[axis].is_multiple_of(options.block_size.max(32)) => {
                Some("its K is not whole blocks")
            }
            _ => None,
        };
        let position =
            graph.nodes.iter().position(|own| std::ptr::eq(own, *node)).filter(|_| readers[name].len() == 1);
        let layer =
            PackedLayer { name: label.clone(), weights: tensor.len(), float_because, is_rescaled: false };
        Some(Weights {
            name: name.clone(),
            axis,
            layer,
            reader: position.map(|at| Reader { node: at, input: node.inputs[0].clone() }),
        })
    };
    nodes.iter().filter_map(weights).unique_by(|weights| weights.name.clone()).collect()
}

fn check_choice(all: &[Weights], options: &BlockOptions) -> Result<()> {
    let no_weights = "the model has no matmul with a matrix of float weights";
    ensure!(!all.is_empty(), ErrorKind::UnsupportedModel.error(no_weights));
    for pattern in options.include.iter().chain(&options.exclude) {
        let unknown =
            format!("no matmul with weights is named `{pattern}`; the first is `{}`", all[0].layer.name);
        ensure!(
            all.iter().any(|weights| matches_pattern(pattern, &weights.layer.name)),
            ErrorKind::BadOption.error(unknown)
        );
    }
    let reasons = all.iter().map(|weights| weights.layer.float_because).collect::<Option<Vec<_>>>();
    match reasons.map(|reasons| reasons.into_iter().unique().join(", or ")) {
        Some(why) => Err(ErrorKind::BadOption
            .error(format!("every matmul stays in float: {why}"))
            .remedy("use smaller blocks, or change {} or {}", [Opt::Include, Opt::Exclude])
            .into()),
        None => Ok(()),
    }
}

/// Edits a model. New nodes wait until the end, so that the positions of the others hold.
struct Writer<'a> {
    model: &'a mut Model,
    block: usize,
    taken: HashSet<String>,
    added: Vec<Node>,
}

impl<'a> Writer<'a> {
    fn new(model: &'a mut Model, block: usize) -> Self {
        let inner = nested_nodes(&model.graph.nodes).into_iter().flat_map(|(_, node)| &node.outputs);
        let taken = model.graph.defined_names().map(String::from).chain(inner.cloned()).collect();
        Self { model, block, taken, added: Vec::new() }
    }

    /// Packs the weights of matmuls that share an input.
    fn pack(&mut self, mut siblings: Vec<&mut Weights>, importance: &Importance) -> Result<()> {
        let dtype = self.model.graph.initializers[&siblings[0].name].dtype();
        let mut matrices: Vec<_> = siblings.iter().map(|weights| self.take(weights)).try_collect()?;
        let measured = importance.of(siblings[0], matrices[0].k);
        let mut squares = measured.map_or_else(|| vec![1.0; matrices[0].k], <[f32]>::to_vec);
        if let Some(wanted) =
            measured.and_then(|_| rounding::factors(&matrices.iter().collect_vec(), self.block, &squares))
        {
            // The weights make up for the reciprocals just as they are stored.
            let reciprocals =
                Tensor::new([wanted.len()], wanted.iter().map(|factor| factor.recip()).collect())?
                    .cast(dtype);
            let factors =
                reciprocals.scalars().map(|reciprocal| reciprocal.to_f64().recip() as f32).collect_vec();
            matrices.iter_mut().for_each(|matrix| matrix.scale(&factors));
            squares = rounding::divided(&squares, &factors);
            self.rescale_input(&mut siblings, reciprocals);
        }
        for (weights, matrix) in izip!(siblings, matrices) {
            self.write(weights, matrix.k, &matrix.round(self.block, &squares, dtype), dtype)?;
        }
        Ok(())
    }

    /// Removes the float weights from the model.
    fn take(&mut self, weights: &Weights) -> Result<Matrix> {
        let tensor = self.model.graph.initializers.remove(&weights.name).expect("it was found among them");
        let (k, floats) = (tensor.shape()[weights.axis], truexec_cpu::cast(&tensor, DType::F32)?);
        let values = floats.values::<f32>()?;
        let wrong = format!("the weights of `{}` are not all finite", weights.layer.name);
        ensure!(values.iter().all(|weight| weight.is_finite()), ErrorKind::BadModel.error(wrong));
        Ok(Matrix {
            values: if weights.axis == 0 { transposed(&values, values.len() / k) } else { values.to_vec() },
            k,
        })
    }

    fn rescale_input(&mut self, siblings: &mut [&mut Weights], reciprocals: Tensor) {
        let Some(Reader { input, .. }) = siblings[0].reader.clone() else { return };
        let (factors, scaled) =
            (self.fresh(&format!("{input}_factors")), self.fresh(&format!("{input}_rescaled")));
        self.model.graph.initializers.insert(factors.clone(), reciprocals);
        self.added.push(Node::new("Mul", [input, factors], [&scaled]).named(&scaled));
        for weights in siblings {
            weights.layer.is_rescaled = true;
            if let Some(Reader { node, .. }) = weights.reader {
                self.model.graph.nodes[node].inputs[0].clone_from(&scaled);
            }
        }
    }

    /// Adds the node that gives the weights under their old name.
    fn write(&mut self, weights: &Weights, k: usize, rounded: &Rounded, dtype: DType) -> Result<()> {
        let (name, columns) = (&weights.name, rounded.codes.len() / k);
        let shape =
            |length: usize| if weights.axis == 0 { vec![length, columns] } else { vec![columns, length] };
        let nibbles = |codes: &[u8], length: usize| {
            let codes = if weights.axis == 0 { transposed(codes, length) } else { codes.to_vec() };
            let bytes = codes.chunks(2).map(|pair| pair[0] | pair.get(1).unwrap_or(&0) << 4);
            ForeignTensor::new(UINT4, shape(length), bytes.collect_vec().into())
        };
        let blocks = k / self.block;
        let scales =
            if weights.axis == 0 { transposed(&rounded.scales, blocks) } else { rounded.scales.clone() };
        let names = ["codes", "scales", "zeros"].map(|part| self.fresh(&format!("{name}_{part}")));
        let graph = &mut self.model.graph;
        graph.foreign_initializers.insert(names[0].clone(), nibbles(&rounded.codes, k));
        graph
            .initializers
            .insert(names[1].clone(), truexec_cpu::cast(&Tensor::new(shape(blocks), scales)?, dtype)?);
        graph.foreign_initializers.insert(names[2].clone(), nibbles(&rounded.zeros, blocks));
        let node = Node::new("DequantizeLinear", names, [name])
            .named(self.fresh(&format!("{name}_DequantizeLinear")));
        self.added.push(node.with("axis", weights.axis as i64).with("block_size", self.block as i64));
        Ok(())
    }

    fn fresh(&mut self, wanted: &str) -> String {
        crate::emit::fresh(&mut self.taken, wanted)
    }

    fn finish(self) -> Result<()> {
        self.model.graph.nodes.splice(0..0, self.added);
        self.model.graph.sort()
    }
}

/// The transpose of a matrix whose rows have `width` elements.
fn transposed<T: Copy>(values: &[T], width: usize) -> Vec<T> {
    (0..width).flat_map(|column| values[column..].iter().step_by(width).copied()).collect()
}
