//! Builds, stores and runs inference engines.
