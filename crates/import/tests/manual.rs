//! `docs/operators.md` is the table of operators. `UPDATE_EXPECT=1 cargo test -p truexec-import` rewrites it.

use truexec_import::{labels, operator_manual};
use truexec_onnx::Node;

#[test]
fn the_manual_lists_the_table() {
    expect_test::expect_file!["../../../docs/operators.md"].assert_eq(&operator_manual());
}

#[test]
fn no_two_nodes_share_a_label() {
    let nodes = ["a", "a", "a#2", "", "a"].map(|name| Node::new("Neg", ["x"], ["y"]).named(name));
    assert_eq!(labels(&nodes), ["a", "a#3", "a#2", "Neg:y", "a#4"]);
}
