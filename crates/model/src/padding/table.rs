//! The values of a constant at every point of some variables, in the one form that equal constants share.

use itertools::{Itertools, izip};
use truexec_ir::{Index, Var, row_major_strides};
use truexec_tensor::Scalar;

/// Keeps arithmetic on an [`Index`] far from overflow.
pub const MAX_INDEX: i64 = 1 << 40;

/// The number of points of `vars`.
pub fn volume(vars: &[Var]) -> usize {
    vars.iter().fold(1, |volume, var| volume.saturating_mul(var.extent))
}

/// The variables of `indices`, in order and once each.
pub fn vars_of(indices: &[Index]) -> Vec<Var> {
    indices.iter().flat_map(Index::vars).sorted().dedup().collect()
}

/// `var`, numbered by its place among `vars`. One that is not among them comes after them.
pub fn renumbered(var: Var, vars: &[Var]) -> Var {
    Var { id: vars.iter().position(|known| known.id == var.id).unwrap_or(vars.len()), ..var }
}

pub fn renumbered_index(index: &Index, vars: &[Var]) -> Index {
    index.substitute(&|var| index_of(renumbered(var, vars)))
}

pub fn index_of(var: Var) -> Index {
    Index::var(var.id, var.extent)
}

pub struct Table {
    pub vars: Vec<Var>,
    /// In row-major order.
    pub values: Vec<Scalar>,
}

impl Table {
    /// The values of `element`, which takes a coordinate for each of `vars`.
    pub fn new(vars: &[Var], element: impl Fn(&[i64]) -> Option<Scalar>) -> Option<Self> {
        let (mut point, mut values) = (vec![0; vars.len()], Vec::new());
        for _ in 0..volume(vars) {
            // Zero has two signs, which make no difference here.
            values.push(element(&point).map(|value| match value {
                Scalar::Float(value) => Scalar::Float(value + 0.0),
                other => other,
            })?);
            for (coordinate, var) in point.iter_mut().zip(vars).rev() {
                *coordinate = (*coordinate + 1) % var.extent as i64;
                if *coordinate > 0 {
                    break;
                }
            }
        }
        Some((0..vars.len()).rev().fold(Self { vars: vars.to_vec(), values }, Self::without_if_unused))
    }

    fn strides(&self) -> Vec<usize> {
        row_major_strides(&self.vars.iter().map(|var| var.extent).collect_vec())
    }

    fn without_if_unused(mut self, axis: usize) -> Self {
        let (stride, extent) = (self.strides()[axis], self.vars[axis].extent);
        let slabs = || self.values.chunks(stride * extent);
        if slabs().all(|slab| slab.chunks(stride).all_equal()) {
            self.values = slabs().flat_map(|slab| &slab[..stride]).copied().collect();
            self.vars.remove(axis);
        }
        self
    }

    /// Where each point's value is.
    pub fn position(&self) -> Index {
        Index::dot(&self.vars.iter().copied().map(index_of).collect_vec(), &self.strides())
    }

    /// The values as an expression, if they are integers that go up or down in even steps.
    pub fn as_affine(&self) -> Option<Index> {
        let at = |position: usize| match self.values[position] {
            Scalar::Int(value) if value.abs() < MAX_INDEX.into() => Some(value as i64),
            _ => None,
        };
        let (first, strides) = (at(0)?, self.strides());
        let steps: Vec<_> = strides.iter().map(|&stride| Some(at(stride)? - first)).collect::<Option<_>>()?;
        let fits = |position: usize| {
            let parts = izip!(&self.vars, &strides, &steps);
            let rise: i64 =
                parts.map(|(var, stride, step)| (position / stride % var.extent) as i64 * step).sum();
            at(position) == Some(first + rise)
        };
        let terms = izip!(&self.vars, &steps).map(|(&var, &step)| index_of(var) * step);
        (0..self.values.len()).all(fits).then(|| terms.fold(first.into(), |sum, term| sum + term))
    }
}
