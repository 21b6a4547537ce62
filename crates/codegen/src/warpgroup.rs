//! Spells out `wgmma`, whose operand list grows with its columns.

use itertools::Itertools;
use truexec_plan::Precision;

/// Where the operands of a multiplication are, and what becomes of the old sums.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operands {
    /// Both in shared memory, with the summed axis contiguous.
    Shared,
    /// The same, and the old sums are dropped.
    SharedAnew,
    /// The first in registers, and the second in shared memory with its columns contiguous.
    Transposed,
}

/// A function `name(sums, a, b)` that multiplies 32 bytes of 64 rows and of `columns` columns.
pub fn warpgroup_multiply(name: &str, precision: Precision, columns: usize, operands: Operands) -> String {
    let (types, is_half) = match precision {
        Precision::Fp16 => ("k16.f32.f16.f16", true),
        Precision::Bf16 => ("k16.f32.bf16.bf16", true),
        Precision::Int8 => ("k32.s32.s8.s8", false),
        Precision::Fp8 => ("k32.f32.e4m3.e4m3", false),
        _ => ("k8.f32.tf32.tf32", false),
    };
    let (sum, class, signs) =
        if precision == Precision::Int8 { ("int", 'r', "") } else { ("float", 'f', ", 1, 1") };
    let (access, keeps) = if operands == Operands::SharedAnew { ('=', 0) } else { ('+', 1) };
    let count = columns / 2;
    let slots = |range: std::ops::Range<usize>| range.map(|slot| format!("%{slot}")).join(", ");
    let (a_type, a_slots, a_inputs, transposes) = match operands {
        Operands::Transposed => {
            let inputs = (0..4).map(|word| format!("\"r\"(a[{word}])")).join(", ");
            ("const u32*", format!("{{{}}}", slots(count + 1..count + 5)), inputs, ", 1")
        }
        _ => ("u64", format!("%{}", count + 1), "\"l\"(a)".into(), if is_half { ", 0, 0" } else { "" }),
    };
    format!(
        "INLINE void {name}({sum}* sums, {a_type} a, u64 b) {{
  asm volatile(\"wgmma.mma_async.sync.aligned.m64n{columns}{types} {{{}}}, {a_slots}, %{count}, {keeps}{signs}{transposes};\"
               : {} : \"l\"(b), {a_inputs});
}}",
        slots(0..count),
        (0..count).map(|slot| format!("\"{access}{class}\"(sums[{slot}])")).join(", "),
    )
}
