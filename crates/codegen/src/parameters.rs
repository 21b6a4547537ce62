//! The one structure that a kernel takes, built up as its text asks for values.

use crate::scalar::storage_type;
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use truexec_plan::{Buffer, BufferId};

/// A member of a kernel's parameter.
#[derive(Clone, Debug, PartialEq)]
pub enum Field {
    /// A 32-bit integer.
    Int(i32),
    /// A 64-bit integer.
    Long(i64),
    /// A 32-bit size that the kernel divides by.
    Divisor(Divisor),
    /// A 32-bit float.
    Float(f32),
    /// An address.
    Pointer {
        /// The buffer that it is based on.
        buffer: BufferId,
        /// The bytes from the buffer's start. Padding may put it outside.
        offset: i64,
        /// Whether the kernel stores through it. It then never loads anything that it has not stored.
        is_written: bool,
    },
    /// The 128 bytes of a TMA tensor map.
    Map(TensorMap),
    /// The address of three `i64`: one more than [`Field::Number`], an index out of range, and that range.
    Fault,
    /// The kernel's position in its plan, as an `i32`.
    Number,
    /// An `i32` that says whether to go through the work backwards.
    Backwards,
    /// The address of weights that a later kernel reads, and that this one may prefetch into L2.
    NextWeights,
    /// Their size as an `i64`, a multiple of 16. Zero means none.
    NextWeightsBytes,
}

/// A size with its reciprocal, since a GPU has no instruction that divides. `arithmetic.cu` has the other half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Divisor(u32);

impl Divisor {
    fn shift(self) -> u32 {
        31 + self.0.next_power_of_two().ilog2()
    }

    fn multiplier(self) -> u32 {
        (1u64 << self.shift()).div_ceil(self.0.max(1).into()) as u32
    }

    pub(crate) fn to_bytes(self) -> Vec<u8> {
        [self.0, self.multiplier()].map(u32::to_le_bytes).concat()
    }
}

/// A tensor as TMA is to see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorMap {
    /// The buffer that holds it.
    pub buffer: BufferId,
    /// The bytes from the buffer's start to its first element. A ragged map starts outside.
    pub offset: i64,
    /// Whether the innermost axis counts floats that are rounded to TF32. Otherwise it counts bytes.
    pub is_tf32: bool,
    /// From the innermost out.
    pub axes: Vec<MapAxis>,
    /// For the im2col mode, on NHWC or NDHWC images: how the filter moves, from the width out. Else empty.
    pub im2col: Vec<Im2colAxis>,
}

/// An axis of a tensor map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapAxis {
    /// The number of positions.
    pub size: usize,
    /// The bytes between them.
    pub stride: usize,
    /// How many of them one load takes.
    pub box_size: usize,
}

/// The bounding box of a filter's corner along one axis of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Im2colAxis {
    /// Where the corner starts, from the first pixel.
    pub lower_corner: i32,
    /// Where it may end, from the last.
    pub upper_corner: i32,
    /// Its step.
    pub stride: i32,
}

pub struct Parameters<'a> {
    buffers: &'a [Buffer],
    members: Vec<(String, Field)>,
    /// The position of the member for each role that a size plays.
    sizes: HashMap<u64, usize>,
}

impl<'a> Parameters<'a> {
    pub fn new(buffers: &'a [Buffer]) -> Self {
        Self { buffers, members: Vec::new(), sizes: HashMap::new() }
    }

    /// Adds a member that a template knows by `name`.
    pub fn add(&mut self, name: &str, field: Field) {
        if !self.members.iter().any(|(known, _)| known == name) {
            self.members.push((name.into(), field));
        }
    }

    pub fn ints<const N: usize>(&mut self, values: [(&str, usize); N]) {
        values.into_iter().for_each(|(name, value)| self.add(name, Field::Int(value as i32)));
    }

    pub fn divisors<const N: usize>(&mut self, values: [(&str, usize); N]) {
        values.into_iter().for_each(|(name, value)| self.add(name, Field::Divisor(Divisor(value as u32))));
    }

    pub fn longs<const N: usize>(&mut self, values: [(&str, usize); N]) {
        values.into_iter().for_each(|(name, value)| self.add(name, Field::Long(value as i64)));
    }

    /// The expression by which generated text reads `field`.
    pub fn lifted(&mut self, field: Field) -> String {
        let same = |(name, known): &(String, Field)| name.starts_with("lifted") && *known == field;
        let position = self.members.iter().position(same).unwrap_or_else(|| {
            self.members.push((format!("lifted{}", self.members.len()), field));
            self.members.len() - 1
        });
        format!("p.{}", self.members[position].0)
    }

    /// As [`Parameters::lifted`], but sizes share a member only if they play the same `role`. So the text is the same
    /// whether or not two of them, such as a height and a width, happen to be equal.
    pub fn size(&mut self, role: impl Hash, value: i64) -> String {
        self.in_role((role, value), i32::try_from(value).map_or(Field::Long(value), Field::Int))
    }

    /// The same, for a size to divide by.
    pub fn divisor(&mut self, role: impl Hash, value: u32) -> String {
        self.in_role(("divisor", role, value), Field::Divisor(Divisor(value)))
    }

    fn in_role(&mut self, role: impl Hash, field: Field) -> String {
        let role = self.sizes.hasher().hash_one(role);
        let position = *self.sizes.entry(role).or_insert_with(|| {
            self.members.push((format!("size{}", self.members.len()), field));
            self.members.len() - 1
        });
        format!("p.{}", self.members[position].0)
    }

    /// The address of an element.
    pub fn pointer(&self, buffer: BufferId, element: i64, is_written: bool) -> Field {
        Field::Pointer { buffer, offset: element * self.buffers[buffer.0].dtype.size() as i64, is_written }
    }

    /// Adds what the function `resolved` needs.
    pub fn report_faults(&mut self) {
        self.add("fault", Field::Fault);
        self.add("number", Field::Number);
    }

    pub fn declaration(&self) -> String {
        let member = |(name, field): &(String, Field)| {
            let kind = match field {
                Field::Int(_) | Field::Number | Field::Backwards => "int".into(),
                Field::Long(_) | Field::NextWeightsBytes => "i64".into(),
                Field::Divisor(_) => "Divisor".into(),
                Field::Float(_) => "float".into(),
                Field::Pointer { buffer, is_written, .. } => {
                    let qualifier = if *is_written { "" } else { "const " };
                    format!("{qualifier}{}*", storage_type(self.buffers[buffer.0].dtype))
                }
                Field::Map(_) => "TensorMap".into(),
                Field::Fault => "Fault*".into(),
                Field::NextWeights => "const char*".into(),
            };
            format!("  {kind} {name};\n")
        };
        format!("struct Params {{\n{}}};\n", self.members.iter().map(member).collect::<String>())
    }

    pub fn into_fields(self) -> Vec<Field> {
        self.members.into_iter().map(|(_, field)| field).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn a_reciprocal_divides_exactly() {
        for size in (1..3000).chain([409_600, (1 << 29) + 1, 1 << 30, i32::MAX as u32]) {
            let (divisor, last) = (Divisor(size), i32::MAX as u32 / size * size);
            for x in [0, size - 1, size, last - 1, last, i32::MAX as u32] {
                let quotient = (u64::from(x) * u64::from(divisor.multiplier())) >> divisor.shift();
                assert_eq!(quotient, u64::from(x / size), "{x} / {size}");
            }
        }
    }
}
