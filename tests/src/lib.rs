//! Test suites that run on every back end.
