//! Spells out `wgmma`, whose operand list grows with its N.

use itertools::Itertools;
use truexec_plan::Precision;

/// Swizzled tiles start at a multiple of this many bytes of shared memory.
pub const TILE_ALIGNMENT: usize = 1024;

/// Where the operands are, and what becomes of the accumulators' old values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// A and B are in shared memory, both K-major.
    SharedA,
    /// The same, and the accumulators are overwritten.
    SharedAOverwriting,
    /// A is in registers, and B in shared memory and N-major, as attention's V is.
    RegisterA,
}

/// A function `name(accumulators, a, b)` that issues one `wgmma` of 64 by `n`, over 32 bytes of K.
pub fn function(name: &str, precision: Precision, n: usize, form: Form) -> String {
    let (types, is_16_bit) = match precision {
        Precision::Fp16 => ("k16.f32.f16.f16", true),
        Precision::Bf16 => ("k16.f32.bf16.bf16", true),
        Precision::Int8 => ("k32.s32.s8.s8", false),
        Precision::Fp8 => ("k32.f32.e4m3.e4m3", false),
        _ => ("k8.f32.tf32.tf32", false),
    };
    let (accumulator, constraint, scales_ab) =
        if precision == Precision::Int8 { ("int", 'r', "") } else { ("float", 'f', ", 1, 1") };
    let (access, scale_d) = if form == Form::SharedAOverwriting { ('=', 0) } else { ('+', 1) };
    let count = n / 2;
    let slots = |range: std::ops::Range<usize>| range.map(|slot| format!("%{slot}")).join(", ");
    let (a_type, a_slots, a_inputs, transposes) = match form {
        Form::RegisterA => {
            let inputs = (0..4).map(|word| format!("\"r\"(a[{word}])")).join(", ");
            ("const u32*", format!("{{{}}}", slots(count + 1..count + 5)), inputs, ", 1")
        }
        _ => ("u64", format!("%{}", count + 1), "\"l\"(a)".into(), if is_16_bit { ", 0, 0" } else { "" }),
    };
    format!(
        "INLINE void {name}({accumulator}* acc, {a_type} a, u64 b) {{
  asm volatile(\"wgmma.mma_async.sync.aligned.m64n{n}{types} {{{}}}, {a_slots}, %{count}, {scale_d}{scales_ab}{transposes};\"
               : {} : \"l\"(b), {a_inputs});
}}",
        slots(0..count),
        (0..count).map(|slot| format!("\"{access}{constraint}\"(acc[{slot}])")).join(", "),
    )
}
