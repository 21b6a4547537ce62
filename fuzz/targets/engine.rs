//! Any bytes are refused, or are an engine whose parts are each refused or read.

#![no_main]

use truexec_engine::EngineFile;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // The header's hash is made right, or no change would get past it.
    let mut bytes = bytes.to_vec();
    let length = bytes.get(12..16).map_or(0, |length| u32::from_le_bytes(length.try_into().unwrap()));
    if let Some(hash) = bytes.get(48..48 + length as usize).map(blake3::hash) {
        bytes[16..48].copy_from_slice(hash.as_bytes());
    }
    if let Ok(file) = EngineFile::from_bytes(bytes) {
        let _ = (file.origin(), file.options(), file.narrowed_weights(), file.model(), file.verify());
        let _ = (file.summary().flops(), file.summary().flops_share());
    }
});
