//! A graph builder that invents the inputs and weights as it goes, and knows a few layers.

use anyhow::Result;
use std::ops::{Deref, DerefMut};
use truexec_ir::{Builder, Graph, Index, ReduceOp, ScalarOp, Value, WindowAxis};
use truexec_report::Precision;
use truexec_tensor::{DType, Scalar, Tensor};

/// A [`Builder`], with the inputs of its graph.
pub struct Sketch {
    builder: Builder,
    inputs: Vec<Tensor>,
    pub(crate) precision: Precision,
    pub(crate) rng: fastrand::Rng,
}

impl Deref for Sketch {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl DerefMut for Sketch {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.builder
    }
}

impl Sketch {
    /// A sketch whose operands suit `precision`.
    pub fn new(precision: Precision, seed: u64) -> Self {
        Self {
            builder: Builder::default(),
            inputs: Vec::new(),
            precision,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// The graph of `outputs`, and its inputs.
    pub fn finish(self, outputs: &[Value]) -> (Graph, Vec<Tensor>) {
        let named = outputs.iter().enumerate().map(|(position, &value)| (format!("y{position}"), value));
        (self.builder.finish(named), self.inputs)
    }

    /// An input that holds `tensor`.
    pub fn given(&mut self, tensor: Tensor) -> Value {
        let value = self.builder.input(&format!("x{}", self.inputs.len()), tensor.dtype(), tensor.shape());
        self.inputs.push(tensor);
        value
    }

    /// Floats between `-size` and `size`.
    pub fn noise(&mut self, shape: &[usize], size: f64) -> Tensor {
        Tensor::from_fn(DType::F32, shape, |_| Scalar::Float(size * (2.0 * self.rng.f64() - 1.0)))
    }

    /// An input of floats between minus one and one.
    pub fn floats(&mut self, shape: &[usize]) -> Value {
        let tensor = self.noise(shape, 1.0);
        self.given(tensor)
    }

    /// An input of integers in `range`.
    pub fn integers(&mut self, dtype: DType, shape: &[usize], range: std::ops::Range<i64>) -> Value {
        let tensor = Tensor::from_fn(dtype, shape, |_| self.rng.i64(range.clone()).into());
        self.given(tensor)
    }

    /// A weight of floats between `-size` and `size`.
    pub fn weights(&mut self, shape: &[usize], size: f64) -> Value {
        let tensor = self.noise(shape, size);
        self.named(tensor)
    }

    fn named(&mut self, tensor: Tensor) -> Value {
        let name = format!("w{}", self.graph().nodes.len());
        self.weight(&name, tensor)
    }

    /// Floats that enter the MMAs of the sketch's precision unchanged: in 8 bits, dequantized data.
    ///
    /// A weight has a scale for each position on its first axis.
    pub fn operand(&mut self, shape: &[usize], is_weight: bool) -> Result<Value> {
        let (dtype, size) = match self.precision {
            Precision::Int8 => (DType::I8, 129.0),
            Precision::Fp8 => (DType::F8E4M3, 128.0),
            Precision::Bf16 => (DType::Bf16, 1.0),
            Precision::Fp16 | Precision::Tf32 => (DType::F16, 1.0),
            _ => (DType::F32, 1.0),
        };
        let data = self.noise(shape, size).cast(dtype);
        let data = if dtype.size() == 1 { data } else { data.cast(DType::F32) };
        let data = if is_weight { self.named(data) } else { self.given(data) };
        if dtype.size() > 1 {
            return Ok(data);
        }
        let mut scales = vec![1; shape.len()];
        scales[0] = if is_weight { shape[0] } else { 1 };
        let scales = Tensor::from_fn(DType::F32, scales, |_| Scalar::Float((1.0 + self.rng.f64()) / 200.0));
        let factors = [self.cast(data, DType::F32)?, self.constant(scales)];
        self.map(ScalarOp::Mul, &factors)
    }

    /// Applies `op` to `x` and a weight that changes along `axis` only.
    pub fn per_channel(&mut self, op: ScalarOp, x: Value, axis: usize) -> Result<Value> {
        let mut shape = vec![1; self.shape(x).len()];
        shape[axis] = self.shape(x)[axis];
        let weights = self.weights(&shape, 1.0);
        self.map(op, &[x, weights])
    }

    /// A matmul with a bias, whose results are about as large as its input.
    pub fn linear(&mut self, x: Value, columns: usize) -> Result<Value> {
        let last = self.shape(x).len() - 1;
        let k = self.shape(x)[last];
        let weights = self.weights(&[k, columns], (2.0 / k as f64).sqrt());
        let product = self.matmul(x, weights)?;
        self.per_channel(ScalarOp::Add, product, last)
    }

    /// A convolution of images with square filters, followed by a batch norm.
    pub fn conv_norm(
        &mut self,
        x: Value,
        outputs: usize,
        taps: usize,
        stride: usize,
        groups: usize,
    ) -> Result<Value> {
        let channels = self.shape(x)[1] / groups;
        let weights =
            self.weights(&[outputs, channels, taps, taps], (4.0 / (channels * taps * taps) as f64).sqrt());
        let sums =
            self.conv(x, weights, groups, &[WindowAxis { stride, dilation: 1, padding: [taps / 2; 2] }; 2])?;
        let scaled = self.per_channel(ScalarOp::Mul, sums, 1)?;
        self.per_channel(ScalarOp::Add, scaled, 1)
    }

    /// The mean over `axes`, which stay.
    pub fn mean(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let count: usize = axes.iter().map(|&axis| self.shape(x)[axis]).product();
        let sum = self.reduce(ReduceOp::Sum, x, axes, true)?;
        self.map_scalar(ScalarOp::Div, sum, count as f64)
    }

    fn standardize(&mut self, x: Value, axes: &[usize], epsilon: f64) -> Result<Value> {
        let mean = self.mean(x, axes)?;
        let centered = self.map(ScalarOp::Sub, &[x, mean])?;
        let squares = self.map(ScalarOp::Mul, &[centered, centered])?;
        let variance = self.mean(squares, axes)?;
        let padded = self.map_scalar(ScalarOp::Add, variance, epsilon)?;
        let deviation = self.map(ScalarOp::Sqrt, &[padded])?;
        self.map(ScalarOp::Div, &[centered, deviation])
    }

    /// Normalizes over `axes`, and scales and shifts along the first of them.
    pub fn norm(&mut self, x: Value, axes: &[usize], epsilon: f64) -> Result<Value> {
        let normal = self.standardize(x, axes, epsilon)?;
        let scaled = self.per_channel(ScalarOp::Mul, normal, axes[0])?;
        self.per_channel(ScalarOp::Add, scaled, axes[0])
    }

    /// GroupNorm as PyTorch exports it: an InstanceNorm between two reshapes, and then each channel's gamma.
    pub fn group_norm(&mut self, x: Value, groups: usize) -> Result<Value> {
        let shape = self.shape(x).to_vec();
        let grouped = self.reshape(x, &[shape[0], groups, shape[1..].iter().product::<usize>() / groups])?;
        let normal = self.standardize(grouped, &[2], 1e-5)?;
        let normal = self.reshape(normal, &shape)?;
        self.per_channel(ScalarOp::Mul, normal, 1)
    }

    /// Pools images over square windows.
    pub fn pool(&mut self, op: ReduceOp, x: Value, taps: usize, stride: usize) -> Result<Value> {
        let (axis, image) =
            (WindowAxis { stride, dilation: 1, padding: [(taps - 1) / 2; 2] }, self.shape(x).to_vec());
        let positions = |size| axis.positions(size, taps).unwrap_or(1);
        let shape = [image[0], image[1], positions(image[2]), positions(image[3]), taps, taps];
        let at = Index::axes(&shape);
        let spatial = [2, 3].map(|k| axis.coordinate(at[k].clone(), at[k + 2].clone()));
        let windows = self.padded_view(x, &shape, [&at[..2], &spatial].concat(), op.identity(DType::F32))?;
        self.reduce(op, windows, &[4, 5], false)
    }

    /// Splits the last axis of `[samples, rows, channels]` into heads, which come before the rows.
    pub fn split_heads(&mut self, x: Value, heads: usize) -> Result<Value> {
        let shape = self.shape(x).to_vec();
        let split = self.reshape(x, &[shape[0], shape[1], heads, shape[2] / heads])?;
        self.transpose(split, &[0, 2, 1, 3])
    }

    /// Attention of `[samples, rows, channels]` tensors. `mask` changes the scaled scores.
    pub fn attend(
        &mut self,
        operands: [Value; 3],
        heads: usize,
        mask: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let [queries, keys, values] = operands.map(|operand| self.split_heads(operand, heads));
        let (queries, shape) = (queries?, self.shape(operands[0]).to_vec());
        let qk = self.matmul_transposed(queries, keys?)?;
        let scores = self.map_scalar(ScalarOp::Mul, qk, (heads as f64 / shape[2] as f64).sqrt())?;
        let scores = mask(self, scores)?;
        let weights = self.softmax(scores, &[3])?;
        let mixed = self.matmul(weights, values?)?;
        let joined = self.transpose(mixed, &[0, 2, 1, 3])?;
        let channels = self.shape(operands[2])[2];
        self.reshape(joined, &[shape[0], shape[1], channels])
    }

    /// Adds a huge negative number to the scores of the keys that a new input of zeros and ones leaves out.
    pub fn padding_mask(&mut self, scores: Value) -> Result<Value> {
        let (samples, keys) = (self.shape(scores)[0], self.shape(scores)[3]);
        let is_padding = |at: usize| at % keys > (keys - 1) * (at / keys + 1) / (samples + 1);
        let mask = self.given(Tensor::from_fn(DType::I64, [samples, 1, 1, keys], |at| is_padding(at).into()));
        let mask = self.cast(mask, DType::F32)?;
        let bias = self.map_scalar(ScalarOp::Mul, mask, f64::from(f32::MIN))?;
        self.map(ScalarOp::Add, &[scores, bias])
    }

    /// GELU, as PyTorch exports it.
    pub fn gelu(&mut self, x: Value) -> Result<Value> {
        let argument = self.map_scalar(ScalarOp::Div, x, std::f64::consts::SQRT_2)?;
        let erf = self.map(ScalarOp::Erf, &[argument])?;
        let gate = self.map_scalar(ScalarOp::Add, erf, 1.0)?;
        let gated = self.map(ScalarOp::Mul, &[x, gate])?;
        self.map_scalar(ScalarOp::Mul, gated, 0.5)
    }

    /// A layer of BERT.
    pub fn transformer_layer(&mut self, x: Value, heads: usize) -> Result<Value> {
        let channels = self.shape(x)[2];
        let operands = [self.linear(x, channels)?, self.linear(x, channels)?, self.linear(x, channels)?];
        let mixed = self.attend(operands, heads, Self::padding_mask)?;
        let projected = self.linear(mixed, channels)?;
        let sum = self.map(ScalarOp::Add, &[projected, x])?;
        let x = self.norm(sum, &[2], 1e-5)?;

        let up = self.linear(x, 4 * channels)?;
        let gelu = self.gelu(up)?;
        let down = self.linear(gelu, channels)?;
        let sum = self.map(ScalarOp::Add, &[down, x])?;
        self.norm(sum, &[2], 1e-5)
    }

    /// A bottleneck block of ResNet. It has a projection on its residual if it changes the shape.
    pub fn residual_block(&mut self, x: Value, outputs: usize, stride: usize) -> Result<Value> {
        let mut y = x;
        for (taps, stride) in [(1, 1), (3, stride)] {
            y = self.conv_norm(y, outputs / 4, taps, stride, 1)?;
            y = self.map_scalar(ScalarOp::Max, y, 0.0)?;
        }
        y = self.conv_norm(y, outputs, 1, 1, 1)?;
        let residual =
            if self.shape(x) == self.shape(y) { x } else { self.conv_norm(x, outputs, 1, stride, 1)? };
        let sum = self.map(ScalarOp::Add, &[y, residual])?;
        self.map_scalar(ScalarOp::Max, sum, 0.0)
    }
}
