//! NumPy's `.npy` and `.npz` files, in any byte order and axis order, compressed or not.
//!
//! Large arrays that are stored plainly are mapped and not copied, so a data set may exceed memory.

use crate::mapping::{cannot_read, read_file};
use crate::{DType, Tensor, write_atomically};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;
use truexec_error::{ErrorKind, OrKind};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const NPY_MAGIC: &[u8] = b"\x93NUMPY";
const QUOTES: [char; 2] = ['\'', '"'];

/// Reads an `.npy` file.
pub fn read_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    let path = path.as_ref();
    decode_npy(read_file(path)?).with_context(|| cannot_read(path)).or_kind(ErrorKind::BadInput)
}

/// Reads every array of an `.npz` file, in the file's order.
pub fn read_npz(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    let path = path.as_ref();
    let read = |bytes| -> Result<_> {
        let mut archive = Npz::open(bytes)?;
        let names = archive.names().to_vec();
        names.into_iter().enumerate().map(|(index, name)| Ok((name, archive.array(index)?))).collect()
    };
    read(read_file(path)?).with_context(|| cannot_read(path)).or_kind(ErrorKind::BadInput)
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
    let (header, start) = Header::parse(&bytes).context("its .npy header is damaged; save it again")?;
    let (dtype, is_big_endian) = element_type(header.descr)
        .context("its elements are not plain numbers; convert them with .astype() before saving")?;
    let mut data = bytes.slice(start..);
    if is_big_endian {
        data = data.chunks(dtype.size()).flat_map(|element| element.iter().rev().copied()).collect();
    }
    let tensor =
        Tensor::from_bytes(dtype, header.shape, data).context("its data does not match its header")?;
    if header.is_column_major { from_column_major(&tensor) } else { Ok(tensor) }
}

/// The Python dictionary that starts a file. The crates that parse it do so by recursion, which a
/// damaged header can drive past the end of the stack.
struct Header<'a> {
    /// The text from the element type on.
    descr: &'a str,
    is_column_major: bool,
    shape: Vec<usize>,
}

impl<'a> Header<'a> {
    /// The header, and where the data starts.
    fn parse(bytes: &'a [u8]) -> Option<(Self, usize)> {
        let (length, rest) = match bytes.strip_prefix(NPY_MAGIC)? {
            [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
            [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
            _ => return None,
        };
        let (text, data) = rest.split_at_checked(length as usize)?;
        let text = str::from_utf8(text).ok()?;
        let value = |key: &str| {
            let (_, after) = text.rsplit_once(key)?;
            Some(after.strip_prefix(QUOTES)?.trim_start().strip_prefix(':')?.trim_start())
        };
        let order =
            value("fortran_order").filter(|order| order.starts_with("True") || order.starts_with("False"))?;
        let (sizes, _) = value("shape")?.strip_prefix('(')?.split_once(')')?;
        // Python 2 wrote an L after each size.
        let sizes =
            sizes.trim().split_terminator(',').map(|size| size.trim().trim_end_matches('L').parse().ok());
        let header = Self {
            descr: value("descr")?,
            is_column_major: order.starts_with('T'),
            shape: sizes.collect::<Option<_>>()?,
        };
        Some((header, bytes.len() - data.len()))
    }
}

/// The element type, and whether its bytes are in big-endian order.
fn element_type(descr: &str) -> Option<(DType, bool)> {
    use DType::*;
    let (code, _) = descr.strip_prefix(QUOTES)?.split_once(QUOTES)?;
    let plain = code.strip_prefix(['<', '>', '|', '=']).unwrap_or(code);
    let mut types = [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, F32, F64].into_iter();
    Some((types.find(|&dtype| type_code(dtype) == plain)?, code.starts_with('>')))
}

/// NumPy's code for one of its own types, such as `f4`.
fn type_code(dtype: DType) -> String {
    format!("{}{}", &dtype.name()[..1], dtype.size())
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
    if matches!(tensor.dtype(), DType::Bf16 | DType::F8E4M3 | DType::F8E5M2) {
        return encode_npy(&tensor.cast(DType::F32), file);
    }
    let (order, code) = (if tensor.dtype().size() == 1 { '|' } else { '<' }, type_code(tensor.dtype()));
    let shape: String = tensor.shape().iter().map(|extent| format!("{extent},")).collect();
    let header = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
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
        let big_endian = npy(">i2", "False", "(2L, )", &[0, 1, 1, 0]);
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
            (npy("<f4", "False", "(4294967296, 4294967296)", &[]), "too large"),
            ([NPY_MAGIC, &[2, 0, 0, 0, 16, 0], &[b'['; 1 << 20]].concat().into(), "header is damaged"),
            ([NPY_MAGIC, &[2, 0, 255, 255, 255, 255]].concat().into(), "header is damaged"),
        ];
        for (bytes, cause) in cases {
            let message = format!("{:#}", decode_npy(bytes).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }
}
