//! Everything that a back end needs to launch one kernel.

use crate::Field;

/// The name of the entry point in every source.
pub const KERNEL_NAME: &str = "kernel";

/// A kernel's text, its one parameter, and its threads.
#[derive(Clone, Debug)]
pub struct Launch {
    /// CUDA C++ that includes no header.
    pub source: String,
    /// The members of the parameter, in order.
    pub fields: Vec<Field>,
    /// The threads.
    pub grid: Grid,
}

/// The threads of a launch, all along `x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// The number of CTAs.
    pub ctas: usize,
    /// The threads of a CTA.
    pub threads: usize,
    /// A CTA's dynamic shared memory.
    pub shared_bytes: usize,
    /// The CTAs of a cluster.
    pub cluster: usize,
    /// Whether CTAs loop over the work, so that only as many need be launched as run at once.
    pub is_persistent: bool,
}

impl Grid {
    pub(crate) fn new(ctas: usize, threads: usize) -> Self {
        Self { ctas, threads, shared_bytes: 0, cluster: 1, is_persistent: false }
    }
}

impl Launch {
    /// The bytes of the parameter. `bound` gives those of each field that is not a plain number.
    pub fn parameter<E>(&self, mut bound: impl FnMut(&Field) -> Result<Vec<u8>, E>) -> Result<Vec<u8>, E> {
        let (mut parameter, mut widest) = (Vec::new(), 1);
        for field in &self.fields {
            let bytes = match field {
                Field::Int(value) => value.to_le_bytes().into(),
                Field::Long(value) => value.to_le_bytes().into(),
                Field::Divisor(divisor) => divisor.to_bytes(),
                Field::Float(value) => value.to_le_bytes().into(),
                _ => bound(field)?,
            };
            let alignment = bytes.len().min(64);
            widest = widest.max(alignment);
            parameter.resize(parameter.len().next_multiple_of(alignment), 0);
            parameter.extend(bytes);
        }
        parameter.resize(parameter.len().max(1).next_multiple_of(widest), 0);
        Ok(parameter)
    }
}
