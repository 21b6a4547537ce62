//! Inspects and rewrites ONNX models.
