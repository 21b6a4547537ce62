//! Immutable row-major tensors in host memory.

use crate::{DType, Dims, Element, Scalar};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use std::borrow::Cow;
use std::fmt;

/// A row-major array of little-endian elements. Clones share the bytes, which may be a mapped file.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Bytes,
}

struct Owned<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Owned<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// Takes over `values`, which must be as many as `shape` holds.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, Bytes::from_owner(Owned(values)))
    }

    /// Wraps `bytes` without a copy. They need no alignment.
    pub fn from_bytes(dtype: DType, shape: impl Into<Vec<usize>>, bytes: impl Into<Bytes>) -> Result<Self> {
        let (shape, bytes) = (shape.into(), bytes.into());
        let needed = shape.iter().try_fold(dtype.size(), |size, &dim| size.checked_mul(dim.max(1)));
        let needed = needed.with_context(|| format!("the shape {} is too large to address", Dims(&shape)))?;
        let (needed, found) = (if shape.contains(&0) { 0 } else { needed }, bytes.len());
        ensure!(needed == found, "{dtype} {} takes {needed} bytes, but {found} were given", Dims(&shape));
        Ok(Self { dtype, shape, bytes })
    }

    /// Stores `element(i)` at each row-major position `i`, converted as by [`Scalar::cast`].
    pub fn from_fn(
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        mut element: impl FnMut(usize) -> Scalar,
    ) -> Self {
        let shape = shape.into();
        let mut bytes = vec![0; shape.iter().product::<usize>() * dtype.size()];
        for (position, cell) in bytes.chunks_exact_mut(dtype.size()).enumerate() {
            element(position).write(dtype, cell);
        }
        Self { dtype, shape, bytes: bytes.into() }
    }

    /// A tensor of rank zero.
    pub fn scalar(dtype: DType, value: impl Into<Scalar>) -> Self {
        let value = value.into();
        Self::from_fn(dtype, [], |_| value)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Whether an axis has size zero.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The elements, copied only if their bytes are not aligned for `T`.
    pub fn values<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        ensure!(
            T::DTYPE == self.dtype,
            "expected {} elements, but the tensor holds {}",
            T::DTYPE,
            self.dtype
        );
        Ok(match bytemuck::try_cast_slice(&self.bytes) {
            Ok(values) => Cow::Borrowed(values),
            Err(_) => Cow::Owned(bytemuck::pod_collect_to_vec(&self.bytes)),
        })
    }

    /// The element at a row-major position.
    ///
    /// # Panics
    /// If `position` is not below [`Tensor::len`].
    pub fn get(&self, position: usize) -> Scalar {
        let size = self.dtype.size();
        Scalar::read(self.dtype, &self.bytes[position * size..][..size])
    }

    /// The elements in row-major order.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        self.bytes.chunks_exact(self.dtype.size()).map(|bytes| Scalar::read(self.dtype, bytes))
    }

    /// The same elements under another shape.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        Self::from_bytes(self.dtype, shape, self.bytes.clone())
    }

    /// Converts each element as by [`Scalar::cast`].
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype {
            return self.clone();
        }
        Self::from_fn(dtype, self.shape.clone(), |position| self.get(position))
    }

    /// Like [`Tensor::cast`], but fails if a value would change by more than a float's rounding to a
    /// narrower float.
    pub fn convert(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        let max = Scalar::Float(f64::MAX).cast(dtype).to_f64();
        let survives = |before: Scalar, after: Scalar| match (before, after) {
            (Scalar::Float(before), Scalar::Float(after)) => {
                before.is_nan() || before.is_finite() == after.is_finite() && before.abs() <= max
            }
            _ => before.to_int() == after.to_int() && before.to_f64() == after.to_f64(),
        };
        let converted = self.cast(dtype);
        let lost = self.scalars().zip(converted.scalars()).find(|&(before, after)| !survives(before, after));
        match lost {
            None => Ok(converted),
            Some((value, _)) => {
                bail!("it is {} and holds {value}, which {dtype} cannot; save it as {dtype}", self.dtype)
            }
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let shown: Vec<_> = self.scalars().take(SHOWN).map(|value| value.to_string()).collect();
        let more = if self.len() > SHOWN { ", ..." } else { "" };
        write!(formatter, "{} {} [{}{more}]", self.dtype, Dims(&self.shape), shown.join(", "))
    }
}
