//! Internal to truexec: runs a plan on the CPU.
