//! Internal to truexec: compiles, tunes and runs a plan on a GPU.
