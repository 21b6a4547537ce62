//! NumPy's `.npy` and `.npz` files, in any byte order and axis order, compressed or not.
//!
//! Large arrays that are stored plainly are mapped and not copied, so a data set may exceed memory.

use crate::{DType, Tensor, write_atomically};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use npyz::{Endianness, NpyHeader, Order, TypeChar};
use std::fs::{self, File};
use std::io::{self, Cursor, Read, Write};
use std::path::Path;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const NPY_MAGIC: &[u8] = b"\x93NUMPY";

/// Reads an `.npy` file.
pub fn read_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    let path = path.as_ref();
    decode_npy(read_file(path)?).with_context(|| cannot_read(path))
}

/// Reads every array of an `.npz` file, in the file's order.
pub fn read_npz(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    let path = path.as_ref();
    let read = |bytes| -> Result<_> {
        let mut archive = Npz::open(bytes)?;
        let names = archive.names().to_vec();
        names.into_iter().enumerate().map(|(index, name)| Ok((name, archive.array(index)?))).collect()
    };
    read(read_file(path)?).with_context(|| cannot_read(path))
}

/// Writes an `.npy` file atomically. Types that NumPy lacks are widened to `float32`.
pub fn write_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    write_atomically(path, |file| encode_npy(tensor, file))
}

/// Writes an `.npz` file atomically, each array as by [`write_npy`]. A repeated name is written once.
pub fn write_npz<'a>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<()> {
    write_atomically(path, |file| {
        let mut archive = ZipWriter::new_stream(file);
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        let mut written = std::collections::HashSet::new();
        for (name, tensor) in arrays.into_iter().filter(|(name, _)| written.insert(*name)) {
            archive.start_file(format!("{name}.npy"), options.large_file(tensor.len() >= 1 << 28))?;
            encode_npy(tensor, &mut archive)?;
        }
        archive.finish()?;
        Ok(())
    })
}

/// A file's bytes: mapped if it is large, and read otherwise, which also serves pipes.
pub fn read_file(path: impl AsRef<Path>) -> Result<Bytes> {
    const MAPPED_FROM: u64 = 1 << 20;
    let path = path.as_ref();
    let read = || -> io::Result<Bytes> {
        if fs::metadata(path)?.len() < MAPPED_FROM {
            return fs::read(path).map(Bytes::from);
        }
        // SAFETY: the mapping is read-only, and this project replaces files by renaming, which leaves
        // mapped pages as they were. Like every reader of mapped files, it trusts other programs not
        // to rewrite an input in place while it is being read.
        Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&File::open(path)?)? }))
    };
    read().with_context(|| cannot_read(path))
}

pub(crate) fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

pub(crate) fn is_npy(bytes: &[u8]) -> bool {
    bytes.starts_with(NPY_MAGIC)
}

pub(crate) fn is_zip(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"PK\x05\x06")
}

/// An `.npz` file whose arrays are decoded on demand, so that an unused one can do no harm.
pub(crate) struct Npz {
    bytes: Bytes,
    archive: ZipArchive<Cursor<Bytes>>,
    names: Vec<String>,
    entries: Vec<usize>,
}

impl Npz {
    pub(crate) fn open(bytes: Bytes) -> Result<Self> {
        ensure!(is_zip(&bytes), "it is not an .npz file; save it with numpy.savez");
        let archive = ZipArchive::new(Cursor::new(bytes.clone()))
            .context("the archive is cut short or damaged; save it again")?;
        let (mut names, mut entries) = (Vec::new(), Vec::new());
        for (entry, name) in archive.file_names().enumerate() {
            if let Some(name) = name?.strip_suffix(".npy") {
                names.push(name.to_owned());
                entries.push(entry);
            }
        }
        ensure!(
            archive.is_empty() || !names.is_empty(),
            "it is a zip archive without NumPy arrays, perhaps from torch.save; save it with numpy.savez"
        );
        Ok(Self { bytes, archive, names, entries })
    }

    pub(crate) fn names(&self) -> &[String] {
        &self.names
    }

    pub(crate) fn array(&mut self, index: usize) -> Result<Tensor> {
        const DAMAGED: &str = "its data is damaged; save the file again";
        let mut read = || {
            let mut entry = self.archive.by_index(self.entries[index])?;
            let content = match (entry.compression(), entry.data_start()) {
                (CompressionMethod::Stored, Some(start)) => {
                    // Reading the entry is what tests its checksum.
                    let size = io::copy(&mut entry, &mut io::sink()).context(DAMAGED)?;
                    self.bytes.slice(start as usize..(start + size) as usize)
                }
                _ => {
                    let mut content = Vec::new();
                    entry.read_to_end(&mut content).context(DAMAGED)?;
                    content.into()
                }
            };
            decode_npy(content)
        };
        read().with_context(|| format!("array `{}`", self.names[index]))
    }
}

pub(crate) fn decode_npy(bytes: Bytes) -> Result<Tensor> {
    ensure!(is_npy(&bytes), "it is not an .npy file; save it with numpy.save");
    let mut rest = &bytes[..];
    let header = NpyHeader::from_reader(&mut rest).context("its .npy header is damaged; save it again")?;
    let (dtype, big_endian) = element_type(&header.dtype())?;
    let shape: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
    let mut data = bytes.slice(bytes.len() - rest.len()..);
    if big_endian {
        data = data.chunks(dtype.size()).flat_map(|element| element.iter().rev().copied()).collect();
    }
    let tensor = Tensor::from_bytes(dtype, shape, data).context("its data does not match its header")?;
    match header.order() {
        Order::C => Ok(tensor),
        Order::Fortran => from_column_major(&tensor),
    }
}

/// The element type, and whether its bytes are in big-endian order.
fn element_type(described: &npyz::DType) -> Result<(DType, bool)> {
    let refusal = || {
        let described = described.descr();
        format!("its elements, {described}, are not plain numbers; convert them with .astype() before saving")
    };
    let npyz::DType::Plain(plain) = described else { bail!(refusal()) };
    let dtype = match (plain.type_char(), plain.size_field()) {
        (TypeChar::Bool, 1) => DType::Bool,
        (TypeChar::Uint, 1) => DType::U8,
        (TypeChar::Uint, 2) => DType::U16,
        (TypeChar::Uint, 4) => DType::U32,
        (TypeChar::Uint, 8) => DType::U64,
        (TypeChar::Int, 1) => DType::I8,
        (TypeChar::Int, 2) => DType::I16,
        (TypeChar::Int, 4) => DType::I32,
        (TypeChar::Int, 8) => DType::I64,
        (TypeChar::Float, 2) => DType::F16,
        (TypeChar::Float, 4) => DType::F32,
        (TypeChar::Float, 8) => DType::F64,
        _ => bail!(refusal()),
    };
    Ok((dtype, plain.endianness() == Endianness::Big))
}

/// Reorders a tensor whose bytes run along its first axis fastest.
fn from_column_major(stored: &Tensor) -> Result<Tensor> {
    let (shape, size) = (stored.shape(), stored.dtype().size());
    let mut bytes = Vec::with_capacity(stored.bytes().len());
    for position in 0..stored.len() {
        let (source, _) = shape
            .iter()
            .rev()
            .fold((0, position), |(source, rest), &extent| (source * extent + rest % extent, rest / extent));
        bytes.extend_from_slice(&stored.bytes()[source * size..][..size]);
    }
    Tensor::from_bytes(stored.dtype(), shape, bytes)
}

fn encode_npy(tensor: &Tensor, file: &mut impl Write) -> Result<()> {
    let kind = match tensor.dtype() {
        DType::Bf16 | DType::F8E4M3 | DType::F8E5M2 => return encode_npy(&tensor.cast(DType::F32), file),
        DType::Bool => 'b',
        dtype => dtype.name().chars().next().unwrap_or_default(),
    };
    let size = tensor.dtype().size();
    let order = if size == 1 { '|' } else { '<' };
    let shape: String = tensor.shape().iter().map(|extent| format!("{extent},")).collect();
    let header = format!("{{'descr': '{order}{kind}{size}', 'fortran_order': False, 'shape': ({shape}), }}");
    // The format pads its header so that the data starts at a multiple of 64 bytes.
    let preamble = NPY_MAGIC.len() + 4;
    let length = (preamble + header.len() + 1).next_multiple_of(64) - preamble;
    file.write_all(NPY_MAGIC)?;
    file.write_all(&[1, 0])?;
    file.write_all(&u16::try_from(length)?.to_le_bytes())?;
    writeln!(file, "{header:width$}", width = length - 1)?;
    Ok(file.write_all(tensor.bytes())?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Scalar;

    fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Bytes {
        let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
        [NPY_MAGIC, &[1, 0, header.len() as u8, 0], header.as_bytes(), data].concat().into()
    }

    #[test]
    fn every_type_and_rank_survives_an_npz() -> Result<()> {
        use DType::*;
        let path = tempfile::NamedTempFile::new()?.into_temp_path();
        for dtype in [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, F32, F64, Bf16, F8E4M3] {
            let [scalar, empty, matrix] = [&[][..], &[0, 2], &[2, 3]]
                .map(|shape| Tensor::from_fn(dtype, shape, |position| Scalar::Int(position as i128)));
            let written = [("a/b:0", &scalar), ("größe", &empty), ("m.npy", &matrix)];
            write_npz(&path, written)?;
            let stored = if matches!(dtype, Bf16 | F8E4M3) { F32 } else { dtype };
            assert_eq!(
                read_npz(&path)?,
                written.map(|(name, tensor)| (name.to_owned(), tensor.cast(stored)))
            );
        }
        Ok(())
    }

    #[test]
    fn byte_order_and_axis_order_are_undone() -> Result<()> {
        let big_endian = npy(">i2", "False", "(2,)", &[0, 1, 1, 0]);
        assert_eq!(decode_npy(big_endian)?, Tensor::new([2], vec![1i16, 256])?);
        let fortran = npy("|u1", "True", "(2, 3, 2)", &[0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11]);
        assert_eq!(decode_npy(fortran)?, Tensor::new([2, 3, 2], (0..12u8).collect())?);
        Ok(())
    }

    #[test]
    fn compressed_arrays_are_read_and_damage_is_noticed() -> Result<()> {
        for method in [CompressionMethod::Deflated, CompressionMethod::Stored] {
            let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
            archive.start_file("x.npy", SimpleFileOptions::default().compression_method(method))?;
            archive.write_all(&npy("|u1", "False", "(2,)", &[7, 9]))?;
            let mut bytes = archive.finish()?.into_inner();
            assert_eq!(Npz::open(bytes.clone().into())?.array(0)?, Tensor::new([2], vec![7u8, 9])?);
            bytes[60] ^= 1;
            let message = format!("{:#}", Npz::open(bytes.into())?.array(0).unwrap_err());
            assert!(message.contains("damaged"), "{message}");
        }
        Ok(())
    }

    #[test]
    fn bad_files_name_their_cause() {
        let cases = [
            (npy("<f4", "False", "(4,)", &[0; 15]), "takes 16 bytes, but 15"),
            (npy("|O", "False", "(1,)", &[]), "not plain numbers"),
            (npy("<U3", "False", "(1,)", &[0; 12]), "not plain numbers"),
            (npy("<f4", "False", "(4,)", &[]).slice(..20), "header is damaged"),
        ];
        for (bytes, cause) in cases {
            let message = format!("{:#}", decode_npy(bytes).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }
}
