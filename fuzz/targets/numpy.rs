//! Any bytes are refused, or are arrays.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().expect("there is a temporary folder");
    std::fs::write(&file, bytes).expect("it has room");
    let _ = (truexec_tensor::read_npy(&file), truexec_tensor::read_npz(&file));
    let _ = truexec_onnx::tensor_from_bytes(bytes.to_vec());
});
