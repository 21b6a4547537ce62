//! The engine's file: a model, the decisions of its build, and a cache of what they led to.
//!
//! | bytes | hold |
//! |---|---|
//! | 8 | [`MAGIC`] |
//! | 4, 4 | the format's version and the header's length, little-endian |
//! | 32 | the header's BLAKE3 hash |
//! | | the header, and zeros up to the next page |
//! | | the blobs that it points to, each with a hash of its own |
//!
//! No plan is stored, so a file opens in every later release and on any device.

mod header;
mod read;
mod write;

pub use read::{EngineFile, Origin, StoredCoverage};
pub use write::save;

/// As in PNG, the first byte and the line ends show a file that was transferred as text.
const MAGIC: &[u8; 8] = b"\x89TXE\r\n\x1a\n";
const FORMAT: u32 = 1;
const PREFIX_BYTES: usize = 48;
const PAGE: usize = 4096;

fn hash(bytes: &[u8]) -> blake3::Hash {
    update(&mut blake3::Hasher::new(), bytes).finalize()
}

fn update<'a>(hasher: &'a mut blake3::Hasher, bytes: &[u8]) -> &'a mut blake3::Hasher {
    const MIN_PARALLEL_BYTES: usize = 1 << 20;
    if bytes.len() < MIN_PARALLEL_BYTES { hasher.update(bytes) } else { hasher.update_rayon(bytes) }
}
