//! Says what a file is when it is not the ONNX model that it was taken for, and what to do about it.

const EXPORT: &str = "export the model to ONNX first";
const UNPACK: &str = "unpack it and use the .onnx file inside";

/// A complaint that continues "the file is", if the first bytes belong to a known format.
pub fn other_format(bytes: &[u8]) -> Option<String> {
    let has = |offset: usize, magic: &[u8]| bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    let head = &bytes[..bytes.len().min(512)];
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start();

    let (format, remedy) = if bytes.is_empty() {
        ("empty", "download or export it again")
    } else if is_lfs_pointer(bytes) {
        ("a Git LFS pointer, not the data itself", "run `git lfs pull`, or download the raw file")
    } else if is_tensorrt_plan(bytes) {
        ("a TensorRT plan, which only TensorRT can read", "use the ONNX file that it was built from")
    } else if has(0, b"\x89TXE") {
        ("a truexec engine already", "load it as one, or give the ONNX file that it was built from")
    } else if has(0, b"PK\x03\x04") {
        (
            "a zip archive, such as a PyTorch checkpoint",
            "unpack it, or export the model with torch.onnx.export",
        )
    } else if has(0, b"\x1f\x8b") {
        ("compressed with gzip", UNPACK)
    } else if has(257, b"ustar") {
        ("a tar archive", UNPACK)
    } else if has(4, b"\0\0\0\0{") {
        ("in the safetensors format, which holds weights and no graph", EXPORT)
    } else if matches!(bytes, [0x80, 2..=5, ..]) {
        ("a Python pickle, such as an old PyTorch checkpoint", EXPORT)
    } else if has(0, b"GGUF") {
        ("a GGUF model", EXPORT)
    } else if has(0, b"\x89HDF") {
        ("an HDF5 file, such as a Keras model", EXPORT)
    } else if has(4, b"TFL3") {
        ("a TensorFlow Lite model", EXPORT)
    } else if has(4, b"ORTM") {
        ("in ONNX Runtime's own .ort format", "use the ONNX file that it was converted from")
    } else if has(0, b"\x93NUMPY") {
        ("a NumPy array", "name the model first, and give the array as its input")
    } else if text.starts_with(b"<") {
        ("a web page", "download the raw file instead of the page that shows it")
    } else if head.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) {
        ("text, such as a server's error message", "use a model in ONNX's binary format")
    } else {
        return None;
    };
    Some(format!("{format}; {remedy}"))
}

/// Whether `bytes` are what Git LFS leaves in the place of a file that it has not fetched.
pub fn is_lfs_pointer(bytes: &[u8]) -> bool {
    bytes.starts_with(b"version https://git-lfs")
}

/// Whether `bytes` start an engine of TensorRT's.
pub fn is_tensorrt_plan(bytes: &[u8]) -> bool {
    let is_plan_at = |offset: usize| matches!(bytes.get(offset..), Some([b'f' | b'p', b't', b'r', b't', ..]));
    // Ultralytics puts a length and its own JSON in front of the plan.
    let leading_length = bytes.first_chunk().map_or(0, |length| u32::from_le_bytes(*length) as usize);
    is_plan_at(0) || (bytes.get(4) == Some(&b'{') && is_plan_at(leading_length.saturating_add(4)))
}
