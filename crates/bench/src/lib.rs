//! Checks and measures engines.
