//! Internal to truexec: turns ONNX into the tensor graph.
