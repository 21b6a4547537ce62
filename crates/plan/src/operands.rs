//! Describes each anchor's problem: finds its operands where they already lie, or has them written anew.

use crate::layout::{Arrangement, Layout, Location, ROW_ALIGNMENT};
use crate::precision::Precisions;
use crate::sites::{Sites, domain, image_coordinates, matrix_coordinates};
use crate::stems::is_stem;
use crate::{
    Attention, BATCH, BufferId, COLUMN, COLUMN_GROUP, Depthwise, Domain, Fused, Heads, Matrix, Precision,
};
use crate::{Gemm, Gemv, Packed, Program, ROW, Recurrent, Stem, Varlen, Window, Work, gemv};
use truexec_ir::{Graph, Index, Op, Recurrence, RecurrentInputs, Sequences, Value, WindowAxis};
use truexec_tensor::DType;

/// The id of the variable that counts heads, where an attention's operands are described.
const HEAD: usize = 3;
/// The one that counts the heads that share their keys and values.
const IN_GROUP: usize = 4;

pub struct Operands<'a, 'graph> {
    pub layout: &'a mut Layout<'graph>,
    pub sites: &'a Sites,
    pub storage: &'a [DType],
    pub precisions: &'a Precisions<'a>,
}

/// What a kernel needs of an operand.
struct Need {
    value: Value,
    dtype: DType,
    /// The operand's coordinates at each batch, row, column and head.
    coordinates: Vec<Index>,
    columns: usize,
    /// Used if no existing location serves.
    arrangement: Arrangement,
    /// Groups of a convolution lie side by side in a row, so they need no alignment.
    is_grouped: bool,
}

impl Operands<'_, '_> {
    /// The work of the kernel that `anchor` anchors, with its programs still empty.
    pub fn problem(&mut self, anchor: Value) -> Work {
        let graph = self.layout.graph;
        let node = &graph[anchor];
        let has_mma =
            matches!(node.op, Op::MatMul | Op::Conv { .. } | Op::Attention { .. } | Op::Recurrent(_));
        match (&node.op, has_mma.then(|| self.precisions.gemm(anchor)).flatten()) {
            (Op::MatMul, Some(precision)) => self.matmul(anchor, precision),
            (Op::Conv { window, .. }, Some(precision)) if graph.is_depthwise(anchor) => {
                Work::Depthwise(self.depthwise(anchor, precision.operand_type(), window))
            }
            (Op::Conv { window, .. }, Some(precision)) if is_stem(self.precisions, anchor) => {
                Work::Stem(self.stem(anchor, precision, window))
            }
            (Op::Conv { window, .. }, Some(precision)) => Work::Gemm(self.conv(anchor, precision, window)),
            (&Op::Attention { zero_if_masked }, Some(precision)) => {
                Work::Attention(self.attention(anchor, precision, zero_if_masked))
            }
            (&Op::Recurrent(recurrence), Some(precision)) => {
                Work::Recurrent(self.recurrent(anchor, precision, recurrence))
            }
            _ => crate::rows::problem(self.layout, anchor).unwrap_or_else(|| {
                let Domain { rows, columns, .. } = domain(graph, anchor);
                Work::Fused(Fused { rows, columns, program: Program::default() })
            }),
        }
    }

    fn matmul(&mut self, anchor: Value, precision: Precision) -> Work {
        let graph = self.layout.graph;
        let Domain { batches, rows: m, columns: n } = domain(graph, anchor);
        let (a, b) = (graph[anchor].inputs[0], graph[anchor].inputs[1]);
        let (left, right) = (&graph[a].shape, &graph[b].shape);
        let channels = left[left.len() - 1];
        let need = |value, coordinates, arrangement| Need {
            value,
            dtype: precision.operand_type(),
            coordinates,
            columns: channels,
            arrangement,
            is_grouped: false,
        };
        let weights = Arrangement::Weights { innermost: right.len() - 1, outer_axis: right.len() - 2 };
        let a = need(
            a,
            matrix_coordinates(left, Domain { batches, rows: m, columns: channels }),
            Arrangement::Aligned(left.len() - 1),
        );
        let b = need(b, matrix_coordinates(right, Domain { batches, rows: n, columns: channels }), weights);
        let is_step = self.precisions.options.is_decoder
            && (right.len(), graph[b.value].is_constant, graph[anchor].is_constant) == (2, true, false)
            && !precision.is_quantized()
            && m <= gemv::MAX_DENSE_ROWS
            && channels.is_multiple_of(8);
        let (a, dtype, epilogue) = (self.satisfy(&a).matrix, b.dtype, Program::default());
        let (b, packed, has_few_rows) = match self.packed(b.value, dtype) {
            Some((codes, packed)) => (codes, Some(packed), m <= gemv::MAX_PACKED_ROWS),
            None => (self.satisfy_weights(&b, n), None, is_step),
        };
        if has_few_rows && channels * dtype.size() <= Gemv::MAX_ROW_BYTES {
            let (k, prologue) = (channels, gemv::loading(a, m, channels, dtype));
            return Work::Gemv(Gemv {
                precision,
                m,
                n,
                k,
                weights: b,
                packed,
                twin: None,
                prologue,
                epilogue,
            });
        }
        Work::Gemm(Gemm { precision, batches, m, n, channels, window: None, a, b, packed, epilogue })
    }

    /// The codes of `weights` and what unpacks them to `dtype`, if they are packed. The model's own bytes serve.
    fn packed(&mut self, weights: Value, dtype: DType) -> Option<(Matrix, Packed)> {
        let (graph, node) = (self.layout.graph, &self.layout.graph[weights]);
        let Op::Dequantize(blocks) = node.op else { return None };
        let mut whole = |value: Value, dtype| {
            let reshaped = crate::rewrite::viewed_in_order(graph, value, &graph[value].shape);
            self.layout.whole(reshaped.unwrap_or(value), dtype)
        };
        let (buffer, row_stride) = (whole(node.inputs[0], DType::U8), node.shape[1] / blocks.per_byte());
        let (scales, zeros) =
            (whole(node.inputs[1], dtype), node.inputs.get(2).map(|&zeros| whole(zeros, dtype)));
        Some((Matrix { buffer, offset: 0, batch_stride: 0, row_stride }, Packed { blocks, scales, zeros }))
    }

    fn conv(&mut self, anchor: Value, precision: Precision, axes: &[WindowAxis]) -> Gemm {
        let graph = self.layout.graph;
        let (node, Domain { batches: groups, rows: m, columns: n }) = (&graph[anchor], domain(graph, anchor));
        let (image, filter) = (&graph[node.inputs[0]].shape, &graph[node.inputs[1]].shape);
        let (channels, taps) = (filter[1], filter[2..].iter().product::<usize>());
        let pixels = image.iter().product::<usize>() / image[1];
        let a = Need {
            value: node.inputs[0],
            dtype: precision.operand_type(),
            coordinates: image_coordinates(
                image,
                Domain { batches: groups, rows: pixels, columns: channels },
            ),
            columns: channels,
            arrangement: Arrangement::Aligned(1),
            is_grouped: groups > 1,
        };
        let is_pointwise = taps == 1 && axes.iter().all(|axis| axis.stride == 1 && axis.padding == [0, 0]);
        let window = (!is_pointwise).then(|| window(graph, anchor, axes));
        let (a, b) = (self.satisfy(&a).matrix, self.filter(anchor, precision));
        let epilogue = Program::default();
        Gemm { precision, batches: groups, m, n, channels, window, a, b, packed: None, epilogue }
    }

    fn stem(&mut self, anchor: Value, precision: Precision, axes: &[WindowAxis]) -> Stem {
        let (graph, node) = (self.layout.graph, &self.layout.graph[anchor]);
        Stem {
            precision,
            images: node.shape[0],
            channels: graph[node.inputs[0]].shape[1],
            n: node.shape[1],
            window: window(graph, anchor, axes),
            weights: self.filter(anchor, precision),
            pixel: Program::default(),
            epilogue: Program::default(),
        }
    }

    /// A convolution's weights, with a row for each column and tap.
    fn filter(&mut self, conv: Value, precision: Precision) -> Matrix {
        let graph = self.layout.graph;
        let (value, Domain { batches: groups, columns: n, .. }) =
            (graph[conv].inputs[1], domain(graph, conv));
        let (channels, taps) = (graph[value].shape[1], &graph[value].shape[2..]);
        let rows = n * taps.iter().product::<usize>();
        let [group, row, channel] = Domain { batches: groups, rows, columns: channels }.variables();
        let mut coordinates = row.unflatten(&[&[n], taps].concat());
        coordinates[0] = group * n as i64 + coordinates[0].clone();
        coordinates.insert(1, channel);
        let (dtype, arrangement) =
            (precision.operand_type(), Arrangement::Weights { innermost: 1, outer_axis: 0 });
        self.satisfy_weights(
            &Need { value, dtype, coordinates, columns: channels, arrangement, is_grouped: false },
            n,
        )
    }

    fn depthwise(&mut self, anchor: Value, image_type: DType, axes: &[WindowAxis]) -> Depthwise {
        let (graph, node) = (self.layout.graph, &self.layout.graph[anchor]);
        let (image, filter, channels) = (&graph[node.inputs[0]], &graph[node.inputs[1]], node.shape[1]);
        let pixels = Domain::matrix(image.elements() / channels, channels);
        let need = Need {
            value: node.inputs[0],
            dtype: image_type,
            coordinates: image_coordinates(&image.shape, pixels),
            columns: channels,
            arrangement: Arrangement::Aligned(1),
            is_grouped: false,
        };
        let [_, tap, channel] = Domain::matrix(filter.elements() / channels, channels).variables();
        let coordinates = [vec![channel], tap.unflatten(&filter.shape[1..])].concat();
        let dtype = crate::register_type(node.dtype);
        let taps =
            Need { value: node.inputs[1], dtype, coordinates, arrangement: Arrangement::Aligned(0), ..need };
        Depthwise {
            image_type,
            images: node.shape[0],
            channels,
            window: window(graph, anchor, axes),
            image: self.satisfy(&need).matrix,
            filter: self.satisfy(&taps).matrix,
            epilogue: Program::default(),
        }
    }

    fn attention(&mut self, anchor: Value, precision: Precision, zero_if_masked: bool) -> Attention {
        let graph = self.layout.graph;
        let (node, Domain { batches, rows, columns: v_dim }) = (&graph[anchor], domain(graph, anchor));
        let [q, k, v] = [graph[node.inputs[2]].inputs[0], graph[node.inputs[2]].inputs[1], node.inputs[1]];
        let (scores, &[kv_len, qk_dim]) =
            (&graph[node.inputs[0]], graph[k].shape.last_chunk().expect("an operand is a matrix"));
        let q_len = scores.shape[scores.shape.len() - 2];
        let packed = Sequences::of(node)
            .map(|Sequences { table }| Varlen { table: self.layout.whole(table, DType::I32), tokens: rows });
        // The kernel reads the tokens that the graph gathers into samples.
        let [q, k, v] = [q, k, v].map(|operand| packed.map_or(operand, |_| graph[operand].inputs[0]));
        let need = |value: Value, batch: &Index| {
            let shape = &graph[value].shape;
            let (leading, &[rows, columns]) = shape.split_last_chunk().expect("an operand is a matrix");
            let coordinates =
                [batch.unflatten(leading), vec![Index::var(ROW, rows), Index::var(COLUMN, columns)]].concat();
            let (dtype, arrangement) = (precision.operand_type(), Arrangement::Aligned(shape.len() - 1));
            Need { value, dtype, coordinates, columns, arrangement, is_grouped: false }
        };
        let divisors = || (1..=batches).filter(|divisor| batches % divisor == 0);
        // Exporters repeat K and V for the heads of a group, by a view that ignores which of them it is.
        let is_repeated = |group: &usize| {
            let batch = Index::var(BATCH, batches / group) * *group as i64 + Index::var(IN_GROUP, *group);
            [k, v]
                .iter()
                .all(|&value| self.source(&need(value, &batch)).1.iter().all(|at| !at.uses(IN_GROUP)))
        };
        let kv_group = divisors().rfind(is_repeated).unwrap_or(1);
        let needs = |heads: usize| {
            let sample = Index::var(BATCH, batches / heads) * heads as i64;
            let kv_batch = sample.clone() + Index::var(HEAD, heads / kv_group) * kv_group as i64;
            [need(q, &(sample + Index::var(HEAD, heads))), need(k, &kv_batch), need(v, &kv_batch)]
        };
        // They also often merge samples and heads into one axis; the strides show where they part.
        let copies = |heads: &usize| {
            needs(*heads).iter().filter(|need| self.find(need).is_none() && !self.would_serve(need)).count()
        };
        let may_be_heads = |&heads: &usize| heads % kv_group == 0 && (packed.is_none() || heads == batches);
        let heads = divisors().filter(may_be_heads).min_by_key(copies).unwrap_or(kv_group);
        let [q, k, v] = needs(heads).map(|need| self.satisfy(&need));
        let [score, unmasked_score, key_ranges, epilogue] = Default::default();
        Attention {
            precision,
            batches: scores.elements() / q_len / kv_len,
            heads,
            kv_group,
            q_len,
            kv_len,
            qk_dim,
            v_dim,
            q,
            k,
            v,
            score,
            unmasked_score,
            key_ranges,
            zero_if_masked,
            is_step: self.precisions.options.is_decoder && q_len <= Attention::FEW_QUERIES,
            kv_parts: None,
            varlen: packed,
            epilogue,
        }
    }

    fn recurrent(&mut self, anchor: Value, precision: Precision, recurrence: Recurrence) -> Recurrent {
        let node = &self.layout.graph[anchor];
        let RecurrentInputs { x, weights, bias, initial, lengths } = RecurrentInputs::of(node);
        Recurrent {
            precision,
            recurrence,
            sizes: recurrence.sizes(node),
            x: self.layout.whole(x, self.storage[x.0]),
            weights: self.layout.whole(weights, precision.operand_type()),
            bias: self.layout.whole(bias, DType::F32),
            initial: self.layout.whole(initial, DType::F32),
            lengths: self.layout.whole(lengths, DType::I32),
            epilogue: Program::default(),
        }
    }

    fn satisfy(&mut self, need: &Need) -> Heads {
        if self.find(need).is_none() && self.would_serve(need) {
            let (source, _) = self.source(need);
            self.layout.allocate(source, need.dtype, Arrangement::Aligned(self.sites.innermost[source.0]));
        }
        self.find(need).unwrap_or_else(|| self.write_anew(need))
    }

    /// Weights are only taken where they lie if they fill whole groups of columns, without gaps between batches.
    fn satisfy_weights(&mut self, need: &Need, columns: usize) -> Matrix {
        let is_whole = |heads: &Heads| {
            let Matrix { batch_stride, row_stride, .. } = heads.matrix;
            columns.is_multiple_of(COLUMN_GROUP) && batch_stride.is_multiple_of(COLUMN_GROUP * row_stride)
        };
        let own = |location: &&Location| {
            self.layout.buffer(location).dtype == need.dtype && self.layout.graph[need.value].is_constant && {
                let (address, elements) =
                    need.arrangement.addresses(&self.layout.graph[need.value].shape, need.dtype);
                (&location.address, self.layout.buffer(location).elements) == (&address, elements)
            }
        };
        let shared = self
            .layout
            .locations(need.value)
            .find(own)
            .and_then(|location| strides(need, location, &need.coordinates));
        shared.or(self.find(need).filter(is_whole)).unwrap_or_else(|| self.write_anew(need)).matrix
    }

    fn write_anew(&mut self, need: &Need) -> Heads {
        let location = self.layout.allocate(need.value, need.dtype, need.arrangement);
        strides(need, &location, &need.coordinates).expect("the arrangement was chosen to serve")
    }

    fn find(&self, need: &Need) -> Option<Heads> {
        let (source, coordinates) = self.source(need);
        [(need.value, &need.coordinates), (source, &coordinates)].into_iter().find_map(
            |(value, coordinates)| {
                let mut typed = self
                    .layout
                    .locations(value)
                    .filter(|location| self.layout.buffer(location).dtype == need.dtype);
                typed.find_map(|location| strides(need, location, coordinates))
            },
        )
    }

    /// Whether the tensor behind a view would serve if it were stored the way that it prefers.
    fn would_serve(&self, need: &Need) -> bool {
        let (source, coordinates) = self.source(need);
        let node = &self.layout.graph[source];
        let is_computed =
            !node.is_constant && self.layout.given[source.0].is_none() && !node.shape.is_empty();
        is_computed && self.storage[source.0] == need.dtype && {
            let (address, _) =
                Arrangement::Aligned(self.sites.innermost[source.0]).addresses(&node.shape, need.dtype);
            strides(need, &Location { buffer: BufferId(0), address }, &coordinates).is_some()
        }
    }

    fn source(&self, need: &Need) -> (Value, Vec<Index>) {
        let node = &self.layout.graph[need.value];
        match &node.op {
            Op::View { coordinates, fill: None } => {
                (node.inputs[0], coordinates.iter().map(|index| index.at(&need.coordinates)).collect())
            }
            _ => (need.value, need.coordinates.clone()),
        }
    }
}

/// The geometry of a convolution, with as many leading axes of one as it lacks to three.
fn window(graph: &Graph, conv: Value, axes: &[WindowAxis]) -> Window {
    fn padded<T: Copy>(items: &[T], filler: T) -> [T; 3] {
        std::array::from_fn(|k| (k + items.len()).checked_sub(3).map_or(filler, |k| items[k]))
    }
    let sizes = |value: Value| padded(&graph[value].shape[2..], 1);
    let inputs = &graph[conv].inputs;
    Window {
        input: sizes(inputs[0]),
        output: sizes(conv),
        taps: sizes(inputs[1]),
        axes: padded(axes, WindowAxis::DENSE),
    }
}

/// Describes `location` as matrices, if at `coordinates` it has contiguous, aligned rows.
fn strides(need: &Need, location: &Location, coordinates: &[Index]) -> Option<Heads> {
    let (address, unit) = (location.address.at(coordinates), ROW_ALIGNMENT / need.dtype.size());
    let stride = |id: usize, unit: usize| {
        let stride = usize::try_from(address.stride(id)?).ok()?;
        let repeats = stride == 0 && need.coordinates.iter().any(|index| index.uses(id));
        (stride % unit == 0 && !repeats).then_some(stride)
    };
    let offset = usize::try_from(address.offset()).ok().filter(|offset| offset % unit == 0)?;
    (stride(COLUMN, 1)? <= 1).then_some(())?;
    let row_stride =
        Some(stride(ROW, unit)?).filter(|&stride| stride > 0).unwrap_or(need.columns.next_multiple_of(unit));
    let batch_stride = stride(BATCH, if need.is_grouped { 1 } else { unit })?;
    Some(Heads {
        matrix: Matrix { buffer: location.buffer, offset, batch_stride, row_stride },
        head_stride: stride(HEAD, unit)?,
    })
}
