//! Benchmark reports: schema, findings and rendering.
