//! An import that goes one node at a time, for those who decide on each node as they see its inputs.

use crate::known::Need;
use crate::limits::MAX_AXES;
use crate::session::{Item, Scope, Session};
use crate::support::Functions;
use crate::{Bindings, Evaluator, Facts, ops};
use anyhow::{Context, Result, ensure};
use truexec_ir::{Op, Value};
use truexec_onnx::{Model, Node};
use truexec_tensor::{DType, Dims, Tensor};

/// The tensors of a model's main graph, as far as its nodes have been given.
pub struct Walk<'a> {
    pub(crate) session: Session<'a>,
    pub(crate) scope: Scope<'static>,
    bindings: &'a Bindings,
}

impl<'a> Walk<'a> {
    /// Starts with the inputs and the initializers of `model`.
    pub fn start(model: &Model, bindings: &'a Bindings, evaluator: Evaluator<'a>) -> Result<Self> {
        let session = Session::new(Functions::of(model), evaluator);
        let mut walk = Self { session, scope: Scope::root(model.opsets.clone().into()), bindings };
        if model.opset() > ops::NEWEST_OPSET {
            walk.session.notes.get_mut().push(format!(
                "the model has opset {}, and its operators are given their meaning in opset {}, the newest known; check its outputs",
                model.opset(),
                ops::NEWEST_OPSET
            ));
        }
        for input in &model.graph.inputs {
            let dtype = input.dtype.with_context(|| {
                format!("its type is {}, and only tensors of numbers are supported", input.type_name())
            });
            let value = dtype
                .and_then(|dtype| walk.session.bind_input(&input.name, dtype, input.fixed_shape(), bindings));
            let value = value.with_context(|| format!("input `{}`", input.name))?;
            walk.scope.items.insert(input.name.clone(), Item::Tensor(value));
        }
        walk.session.start_live(bindings, &mut walk.scope.items)?;
        model.graph.initializers.iter().try_for_each(|(name, tensor)| walk.weight(name, tensor.clone()))?;
        walk.session.bind_foreign_initializers(&model.graph, &mut walk.scope);
        Ok(walk)
    }

    /// Imports `node`. Its outputs replace any tensors of their names.
    pub fn step(&mut self, node: &Node, label: &str) -> Result<()> {
        if let (Some(tensor), [name]) = (node.constant_value(), &node.outputs[..])
            && tensor.bytes().len() >= Model::MIN_WEIGHT_BYTES
        {
            return self.weight(name, tensor);
        }
        let outputs = self.session.run_node(node, &label.into(), &self.scope)?;
        self.scope.bind(&node.outputs, outputs);
        Ok(())
    }

    /// What is known of a tensor, or `None` if there is none of that name whose shape is known before the model runs.
    pub fn facts(&self, name: &str) -> Option<Facts> {
        Some(self.session.facts(self.scope.get(name).ok()?.tensor()?))
    }

    /// The elements of a tensor, if they can be worked out before the model runs.
    pub fn value(&self, name: &str) -> Option<Tensor> {
        let value = self.scope.get(name).ok()?.tensor()?;
        self.session.known(value, Need::Setting).ok()
    }

    fn weight(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        let builder = self.session.builder.get_mut();
        let dtype = self.bindings.weight_types.get(name).copied().unwrap_or(tensor.dtype());
        let stored = builder.weight(name, tensor);
        builder.set_origins([]);
        self.scope.items.insert(name.into(), Item::Tensor(builder.cast(stored, dtype)?));
        Ok(())
    }
}

impl Session<'_> {
    /// Adds the graph's next input, whose shape is the `declared` one unless `bindings` have another.
    pub(crate) fn bind_input(
        &self,
        name: &str,
        dtype: DType,
        declared: Option<Vec<usize>>,
        bindings: &Bindings,
    ) -> Result<Value> {
        let given = bindings.values.get(name);
        let shape = bindings.shapes.get(name).cloned().or(given.map(|tensor| tensor.shape().to_vec()));
        let shape = shape.or(declared).context("its shape is not fixed, and none was given")?;
        ensure!(shape.len() <= MAX_AXES, "it has {} axes, and the limit is {MAX_AXES}", shape.len());
        let mut builder = self.builder.borrow_mut();
        // A broadcast takes no memory, and is refused if the shape is too large to address.
        builder.full(dtype, &shape, 0)?;
        let value = builder.input(name, dtype, &shape);
        if let Some(tensor) = given.filter(|tensor| tensor.shape() == shape) {
            ensure!(tensor.dtype() == dtype, "it must be {dtype} {}, but it is {tensor:?}", Dims(&shape));
            self.knowledge.borrow_mut().inputs.insert(value, tensor.clone());
        } else if shape.contains(&0) {
            self.knowledge.borrow_mut().computed.insert(value, Tensor::from_bytes(dtype, shape, Vec::new())?);
        }
        Ok(value)
    }

    pub(crate) fn facts(&self, value: Value) -> Facts {
        let (builder, knowledge) = (self.builder.borrow(), self.knowledge.borrow());
        let node = &builder.graph()[value];
        let stored = if let Op::Const(constant) = &node.op { Some(&constant.tensor) } else { None };
        let value = stored.or(knowledge.computed.get(&value)).cloned();
        Facts { dtype: node.dtype, shape: node.shape.clone(), is_constant: node.is_constant, value }
    }
}
