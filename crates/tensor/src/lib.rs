//! Element types, host tensors and their files.
//!
//! ```
//! use truexec_tensor::{DType, Tensor};
//!
//! let tensor = Tensor::new([2, 2], vec![1.0f32, 2.0, 3.0, 4.5])?;
//! assert_eq!(tensor.cast(DType::I64).values::<i64>()?[..], [1, 2, 3, 4]);
//! # anyhow::Ok(())
//! ```

mod atomic;
mod data;
mod difference;
mod dims;
mod dtype;
mod mapping;
mod numpy;
mod paths;
mod precision;
mod scalar;
mod source_file;
mod staging;
mod tensor;

pub use bytes::Bytes;
pub use data::{Data, DataReader, Wanted};
pub use dims::Dims;
#[doc(hidden)]
pub use dims::{Family, fold_names, quoted_names};
pub use dtype::{DType, Element};
pub use half::{bf16, f16};
pub use numpy::{read_npy, read_npz, write_npy, write_npz};
pub use precision::Precision;
pub use scalar::Scalar;
pub use tensor::Tensor;
#[doc(hidden)]
pub use {
    atomic::{check_writable, write_atomically},
    difference::Difference,
    dims::{parse_dims, parse_named_dims},
    mapping::{MIN_MAPPED_BYTES, map_file, release_pages},
    paths::{identity, names_file},
    source_file::SourceFile,
};
