//! Imports a vendor's operator as the standard one that it is another spelling of.

use crate::call::{Call, Usage};
use crate::expr::Expr;
use crate::ops;
use crate::session::{Item, Opsets, Scope};
use anyhow::{Context, Result};
use itertools::Itertools;
use truexec_onnx::{Attribute, Node};

/// A node that is being made up. It has its meaning of the newest opset.
pub struct Delegate<'a> {
    op: Call<'a>,
    node: Node,
}

impl<'a> Call<'a> {
    /// Starts a node of the operator `name`, which follows its domain if that is not the standard one.
    pub fn delegate(self, name: &str) -> Delegate<'a> {
        let (domain, op_type) = name.rsplit_once('.').unwrap_or(("", name));
        Delegate { op: self, node: Node::new(op_type, [""; 0], ["result"]).in_domain(domain) }
    }
}

impl<'a> Delegate<'a> {
    pub fn with(self, name: &str, value: impl Into<Attribute>) -> Self {
        Self { node: self.node.with(name, value), ..self }
    }

    /// Gives it the vendor's attribute `own` as `name`, if the vendor's node has that.
    pub fn passing(self, own: &'static str, name: &str) -> Self {
        self.op.attribute(own).into_iter().fold(self, |delegate, value| delegate.with(name, value.clone()))
    }

    /// The first output for `inputs`, of which any may be `None`.
    pub fn apply(mut self, inputs: impl IntoIterator<Item: Into<Option<Expr<'a>>>>) -> Result<Expr<'a>> {
        let inputs =
            inputs.into_iter().map(|input| input.into().map_or(Item::Absent, Item::from)).collect_vec();
        self.node.inputs = vec![String::new(); inputs.len()];
        let (node, scope, usage) = (&self.node, Scope::root(Opsets::default()), Usage::default());
        let call = Call { node, scope: &scope, inputs: &inputs, usage: &usage, widens: false, ..self.op };
        let operator = ops::find(node).with_context(|| format!("{} is not supported", node.op_type))?;
        let outputs = operator.import(call).and_then(|outputs| call.check_all_was_read().map(|()| outputs));
        self.op.tensor_of(&outputs.with_context(|| format!("as {}", node.op_type))?[0])
    }
}
