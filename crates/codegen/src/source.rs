//! Puts a kernel's text together: the prelude, its parameter, its definitions and its templates.

use crate::parameters::Parameters;
use crate::{Generator, Grid, Launch};
use std::fmt::Display;
use truexec_plan::{BATCH, Domain, Precision, ROW};

pub const PRELUDE: [&str; 4] = [
    include_str!("cuda/intrinsics.cu"),
    include_str!("cuda/elements.cu"),
    include_str!("cuda/arithmetic.cu"),
    include_str!("cuda/entry.cu"),
];

pub struct Source<'a> {
    pub generator: &'a Generator<'a>,
    pub parameters: Parameters<'a>,
    text: String,
}

impl<'a> Source<'a> {
    pub fn new(generator: &'a Generator<'a>) -> Self {
        Self { generator, parameters: Parameters::new(generator.buffers), text: String::new() }
    }

    pub fn append(&mut self, text: impl AsRef<str>) {
        self.text.extend([text.as_ref(), "\n"]);
    }

    pub fn constants<const N: usize>(&mut self, values: [(&str, usize); N]) {
        values.into_iter().for_each(|(name, value)| self.append(format!("constexpr int {name} = {value};")));
    }

    pub fn flag(&mut self, name: &str, value: bool) {
        self.append(format!("constexpr bool {name} = {value};"));
    }

    /// A flag for `#if`, around text that names parameters which exist only with it.
    pub fn switch(&mut self, name: &str, value: bool) {
        self.append(format!("#define {name} {}", u8::from(value)));
    }

    pub fn alias(&mut self, name: &str, kind: impl Display) {
        self.append(format!("typedef {kind} {name};"));
    }

    /// Defines `IS_LIVE`, and `live_batches` and `live_rows`: how much of `domain` this run computes.
    pub fn define_live(&mut self, domain: Domain) {
        let live = self.generator.live;
        self.flag("IS_LIVE", live.is_some());
        self.parameters.ints([("result_batches", domain.batches), ("rows", domain.rows)]);
        if let Some(live) = live {
            self.parameters.add("extent", self.parameters.pointer(live.buffer, live.address as i64, false));
            self.parameters.ints([("max_extent", live.bound(domain)), ("extent_scale", live.scale)]);
        }
        for (axis, name, whole) in [(BATCH, "live_batches", "p.result_batches"), (ROW, "live_rows", "p.rows")]
        {
            let is_live = live.is_some_and(|live| live.axis == axis);
            let count = if is_live { "live_extent(p.extent, p.max_extent) * p.extent_scale" } else { whole };
            self.append(format!("INLINE int {name}(const Params& p) {{ return {count}; }}"));
        }
    }

    /// Includes `cp.async` and `mma.sync`, and defines `MmaType`, which picks the MMA. `Operand` must be defined.
    pub fn include_mma_sync(&mut self, precision: Precision) {
        self.append(include_str!("cuda/cp_async.cu"));
        self.append(include_str!("cuda/mma_sync.cu"));
        self.alias("MmaType", if precision == Precision::Tf32 { "tf32" } else { "Operand" });
    }

    /// Defines `as_operand`, with which a kernel on CUDA cores rounds as the TF32 MMA does that it is the reference for.
    /// A GPU without one runs true FP32, as is reported.
    pub fn define_tf32_rounding(&mut self, precision: Precision) {
        self.append("template <class T> INLINE T as_operand(T x) { return x; }");
        if precision == Precision::Tf32 && self.generator.machine.has_mma(precision) {
            self.append(
                "INLINE float as_operand(float x) { \
                 return x == x ? __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu) : x; }",
            );
        }
    }

    pub fn finish(self, grid: Grid) -> Launch {
        let source = [PRELUDE.concat(), self.parameters.declaration(), self.text].join("\n");
        Launch { source, fields: self.parameters.into_fields(), grid }
    }
}
