//! Internal to truexec: turns a plan's kernels into CUDA text.
