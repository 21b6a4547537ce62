//! Internal to truexec: the tensor graph and its reference evaluator.
