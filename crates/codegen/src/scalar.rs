//! The C++ of element types, constants and scalar operations.

use truexec_ir::ScalarOp;
use truexec_plan::register_type;
use truexec_tensor::{DType, Scalar};

/// The type of an element in memory.
pub fn storage_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "boolean",
        DType::U8 => "u8",
        DType::I8 => "i8",
        DType::U16 => "u16",
        DType::I16 => "i16",
        DType::U32 => "u32",
        DType::I32 => "i32",
        DType::U64 => "u64",
        DType::I64 => "i64",
        DType::F8E4M3 => "e4m3",
        DType::F8E5M2 => "e5m2",
        DType::F16 => "f16",
        DType::Bf16 => "bf16",
        DType::F64 => "double",
        _ => "float",
    }
}

/// The type of a variable that holds an element.
pub fn held_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        _ if dtype.is_integer() && dtype.size() < 4 => "i32",
        _ => storage_type(register_type(dtype)),
    }
}

/// A constant, exactly.
pub fn literal(value: Scalar, dtype: DType) -> String {
    let number = value.to_f64();
    match register_type(dtype) {
        DType::Bool => value.to_bool().to_string(),
        DType::F32 if (number as f32).is_finite() => format!("({:?}f)", number as f32),
        DType::F32 => format!("__uint_as_float({:#x})", (number as f32).to_bits()),
        DType::F64 => format!("__longlong_as_double({:#x})", number.to_bits()),
        _ => format!("({}){:#x}ull", held_type(dtype), value.to_int() as u64),
    }
}

/// An operation on variables whose last holds `from`, with a result of `to`.
pub fn operation(op: ScalarOp, operands: &[&str], from: DType, to: DType, is_approximate: bool) -> String {
    use ScalarOp::*;
    let (x, y) = (operands[0], operands[operands.len() - 1]);
    match op {
        Cast | Quantize => conversion(op, x, from, to),
        Select => format!("{x} ? {} : {y}", operands[1]),
        IsNan => format!("{x} != {x}"),
        Equal => format!("{x} == {y}"),
        Less => format!("{x} < {y}"),
        LessEqual => format!("{x} <= {y}"),
        Min => format!("minimum({x}, {y})"),
        Max => format!("maximum({x}, {y})"),
        And => format!("{x} & {y}"),
        Or => format!("{x} | {y}"),
        Xor => format!("{x} ^ {y}"),
        Not if from == DType::Bool => format!("!{x}"),
        _ if from.is_float() => on_floats(op, x, y, from == DType::F64, is_approximate),
        _ => on_integers(op, x, y, from),
    }
}

fn conversion(op: ScalarOp, x: &str, from: DType, to: DType) -> String {
    let target = storage_type(to);
    match to {
        DType::Bool => format!("{x} != 0"),
        DType::I8 if op == ScalarOp::Quantize && from != DType::F64 => format!("rounded_to<i8>({x})"),
        _ if to.is_float() && to.size() < 4 => format!("rounded_to<{target}>({x})"),
        _ if to.is_float() || !from.is_float() => format!("({target}){x}"),
        _ if op == ScalarOp::Cast => format!("saturated<{target}>({x})"),
        _ => format!("saturated<{target}>({})", on_floats(ScalarOp::Round, x, x, from == DType::F64, false)),
    }
}

fn on_floats(op: ScalarOp, x: &str, y: &str, is_double: bool, is_approximate: bool) -> String {
    use ScalarOp::*;
    let (suffix, is_fast) = (if is_double { "" } else { "f" }, is_approximate && !is_double);
    let name = format!("{op:?}").to_lowercase();
    match op {
        Neg => format!("-{x}"),
        Add => format!("{x} + {y}"),
        Sub => format!("{x} - {y}"),
        Mul => format!("{x} * {y}"),
        Div if is_fast => format!("{x} * fast_reciprocal({y})"),
        Div => format!("{x} / {y}"),
        Exp | Erf | Sigmoid | Tanh if is_fast => format!("fast_{name}({x})"),
        Sigmoid => format!("sigmoid({x})"),
        Abs => format!("fabs{suffix}({x})"),
        Round => format!("rint{suffix}({x})"),
        Rem => format!("fmod{suffix}({x}, {y})"),
        Pow => format!("pow{suffix}({x}, {y})"),
        _ => format!("{name}{suffix}({x})"),
    }
}

/// Arithmetic goes through unsigned types, whose overflow C++ defines.
fn on_integers(op: ScalarOp, x: &str, y: &str, dtype: DType) -> String {
    use ScalarOp::*;
    let (exact, unsigned) = (storage_type(dtype), if dtype.size() == 8 { "u64" } else { "u32" });
    let call = |function: &str| format!("{function}<{exact}>({x}, {y})");
    let wrapping = |x: &str, sign: char| format!("({exact})(({unsigned}){x} {sign} ({unsigned}){y})");
    match op {
        Neg => wrapping("0", '-'),
        Abs => format!("{x} > 0 ? {x} : {}", wrapping("0", '-')),
        Not => format!("({exact})~{x}"),
        Add => wrapping(x, '+'),
        Sub => wrapping(x, '-'),
        Mul => wrapping(x, '*'),
        Div => call("quotient"),
        Rem => call("remainder_of"),
        Pow => call("power"),
        ShiftLeft => call("shifted_left"),
        ShiftRight => call("shifted_right"),
        _ => unreachable!("{op:?} does not accept integers"),
    }
}
