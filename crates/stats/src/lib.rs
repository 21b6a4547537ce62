//! Statistics for correlated, heavy-tailed timings.
