//! Internal to truexec: turns a tensor graph into fused kernels and a memory layout.
