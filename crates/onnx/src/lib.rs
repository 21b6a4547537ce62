//! Reads, edits and writes ONNX files.
