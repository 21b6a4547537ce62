//! Kernels that take a live extent from an input, and whose operands are NaN beyond it.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use truexec_ir::{LiveAxis, ReduceOp, ScalarOp, Value};
use truexec_report::Precision;
use truexec_tensor::{DType, Tensor};

type Layer = fn(&mut Sketch, Value) -> Result<Value>;

struct Live {
    name: &'static str,
    shape: &'static [usize],
    axis: usize,
    extent: usize,
    layer: Layer,
}

const fn batch(name: &'static str, shape: &'static [usize], extent: usize, layer: Layer) -> Live {
    Live { name, shape, axis: 0, extent, layer }
}

const LAYERS: &[Live] = &[
    batch("elementwise", &[7, 30], 3, Sketch::gelu),
    batch("vector", &[3000], 1001, Sketch::gelu),
    batch("transpose", &[5, 32, 48], 2, |sketch, x| sketch.transpose(x, &[0, 2, 1])),
    batch("norm", &[300, 96], 131, |sketch, x| sketch.norm(x, &[1], 1e-5)),
    batch("pool", &[4, 8, 12, 12], 3, |sketch, x| sketch.pool(ReduceOp::Max, x, 3, 2)),
    batch("matmul", &[700, 64], 333, |sketch, x| sketch.linear(x, 96)),
    batch("mixed", &[700, 64], 333, |sketch, x| crate::decoders::packed_linear(sketch, x, 96)),
    batch("nothing", &[200, 64], 0, |sketch, x| sketch.linear(x, 32)),
    batch("long_sum", &[130, 1024], 3, |sketch, x| sketch.linear(x, 32)),
    batch("batched_matmul", &[6, 70, 32], 4, |sketch, x| sketch.matmul_transposed(x, x)),
    batch("conv", &[4, 32, 18, 17], 3, |sketch, x| sketch.conv_norm(x, 32, 3, 1, 1)),
    batch("strided_conv", &[5, 16, 15, 15], 2, |sketch, x| sketch.conv_norm(x, 40, 3, 2, 1)),
    batch("stem", &[5, 3, 20, 18], 2, |sketch, x| sketch.conv_norm(x, 32, 3, 2, 1)),
    batch("depthwise", &[5, 24, 13, 11], 2, |sketch, x| sketch.conv_norm(x, 24, 3, 1, 24)),
    batch("attention", &[4, 150, 32], 3, |sketch, x| sketch.attend([x; 3], 2, |_, scores| Ok(scores))),
    Live { name: "queries", shape: &[1, 300, 32], axis: 1, extent: 70, layer: attend_to_memory },
    Live { name: "queries/few", shape: &[1, 4, 32], axis: 1, extent: 3, layer: attend_to_memory },
    batch("attention/short", &[5, 3, 32], 2, |sketch, x| sketch.attend([x; 3], 2, |_, scores| Ok(scores))),
];

fn attend_to_memory(sketch: &mut Sketch, queries: Value) -> Result<Value> {
    let memory = sketch.floats(&[1, 90, 32]);
    sketch.attend([queries, memory, memory], 2, |_, scores| Ok(scores))
}

impl Live {
    fn draw(&self, sketch: &mut Sketch, is_computed: bool) -> Result<Vec<Value>> {
        let mut extent =
            sketch.given(Tensor::scalar(DType::I64, self.extent as i64 + i64::from(is_computed)));
        if is_computed {
            extent = sketch.map_scalar(ScalarOp::Sub, extent, 1)?;
        }
        let (live, noise) = (LiveAxis { axis: self.axis, extent }, sketch.noise(self.shape, 1.0));
        let fresh = self.extent * self.shape[self.axis + 1..].iter().product::<usize>();
        let element = |at| if at < fresh { noise.get(at) } else { f64::NAN.into() };
        let x = sketch.given(Tensor::from_fn(DType::F32, self.shape, element));
        sketch.declare_live(x, vec![live]);
        let y = (self.layer)(sketch, x)?;
        sketch.declare_live(y, vec![live]);
        // Through a table, so that the mask which makes the output whole cannot join the layer's kernel.
        let positions = sketch.iota(self.shape[self.axis])?;
        let y = sketch.take(y, self.axis, positions)?;
        Ok(vec![sketch.mask(y, live, 0.0)?])
    }
}

pub fn cases() -> Vec<Case> {
    let case = |(live, precision): (&'static Live, Precision)| {
        let (name, tolerance) = (format!("live/{}", live.name), rounded_tolerance(precision));
        Case::new(&name, precision, tolerance, move |sketch| live.draw(sketch, precision == Precision::Fp16))
    };
    itertools::iproduct!(LAYERS, [Precision::Fp32, Precision::Fp16]).map(case).collect()
}
