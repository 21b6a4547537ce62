//! Respells a model for a newer operator set, keeping its meaning and every name in it.

use crate::edit::{Editor, node, set_input};
use crate::shapes::{InputShapes, survey};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use std::collections::BTreeMap;
use truexec_import::Facts;
use truexec_onnx::{Attribute, Model, Node};
use truexec_tensor::{DType, Tensor};

/// The versions between which every change of an operator's spelling is known here.
const OPSETS: std::ops::RangeInclusive<i64> = 7..=28;

/// Raises `model` to `opset`, unless it is there already. On failure it is left as it was.
///
/// `shapes` serve only to learn the ranks and types of tensors; free dimensions stay free.
pub fn raise_opset(model: &mut Model, opset: i64, shapes: &InputShapes) -> Result<()> {
    let from = model.opset();
    if from >= opset {
        return Ok(());
    }
    let is_known = (from == 0 || OPSETS.contains(&from)) && OPSETS.contains(&opset);
    ensure!(is_known, "cannot raise opset {from} to {opset}; export the model at opset {opset}");
    let (mut raised, imported) = (model.clone(), survey(model, shapes)?.0);
    let tensors: BTreeMap<_, _> = imported.tensors.into_iter().chain(imported.live_tensors).collect();
    let floats = tensors.values().map(|facts| facts.dtype).filter(|dtype| dtype.is_float());
    let mut raiser = Raiser {
        from,
        to: opset,
        editor: Editor::new(model),
        float_type: floats.clone().all_equal_value().ok(),
    };
    raiser.raise(&mut raised.graph.nodes, &tensors)?;
    for function in &mut raised.functions {
        if let Some(version) = function.opsets.get_mut("").filter(|version| **version < opset) {
            raiser.from = std::mem::replace(version, opset);
            raiser.raise(&mut function.nodes, &BTreeMap::new())?;
        }
    }
    raised.set_opset(opset);
    *model = raised;
    Ok(())
}

struct Raiser {
    from: i64,
    to: i64,
    editor: Editor,
    /// The model's float type, if it has only one.
    float_type: Option<DType>,
}

impl Raiser {
    fn raise(&mut self, nodes: &mut Vec<Node>, tensors: &BTreeMap<String, Facts>) -> Result<()> {
        for mut node in std::mem::take(nodes) {
            node.subgraphs_mut().try_for_each(|graph| self.raise(&mut graph.nodes, &BTreeMap::new()))?;
            let (label, to) = (node.label(), self.to);
            if node.domain.is_empty() {
                self.respell(&mut node, tensors)
                    .with_context(|| format!("cannot raise node `{label}` to opset {to}"))?;
            }
            nodes.append(&mut self.editor.nodes);
            nodes.push(node);
        }
        Ok(())
    }

    fn crosses(&self, version: i64) -> bool {
        self.from < version && version <= self.to
    }

    fn respell(&mut self, node: &mut Node, tensors: &BTreeMap<String, Facts>) -> Result<()> {
        let [input, second] = [0, 1].map(|position| node.input(position).and_then(|name| tensors.get(name)));
        let dtype = input.map(|facts| facts.dtype).or(self.float_type);
        let moves: &[(&str, usize, Option<DType>)] = match node.op_type.as_str() {
            "Slice" if self.crosses(10) => &[("starts", 1, None), ("ends", 2, None), ("axes", 3, None)],
            "Upsample" if self.crosses(9) => &[("scales", 1, None)],
            "Clip" if self.crosses(11) => &[("min", 1, dtype), ("max", 2, dtype)],
            "Pad" if self.crosses(11) => &[("pads", 1, None), ("value", 2, dtype)],
            "Dropout" if self.crosses(12) => &[("ratio", 1, Some(DType::F32))],
            "Squeeze" | "Unsqueeze" | "ReduceSum" if self.crosses(13) => &[("axes", 1, None)],
            "Split" if self.crosses(13) => &[("split", 1, None)],
            name if name.starts_with("Reduce") && self.crosses(18) => &[("axes", 1, None)],
            _ => &[],
        };
        for &(name, position, dtype) in moves {
            let value = match node.attributes.remove(name) {
                None => continue,
                Some(Attribute::Ints(values)) => Tensor::new([values.len()], values)?,
                Some(Attribute::Floats(values)) => Tensor::new([values.len()], values)?,
                Some(Attribute::Float(value)) => {
                    Tensor::scalar(dtype.context("the type of its input is not known")?, f64::from(value))
                }
                Some(_) => bail!("its attribute `{name}` is not a constant"),
            };
            set_input(node, position, self.editor.constant(value));
        }
        self.restore_meaning(node, input, second)
    }

    fn restore_meaning(
        &mut self,
        node: &mut Node,
        input: Option<&Facts>,
        second: Option<&Facts>,
    ) -> Result<()> {
        let mut set = |name: &str, value: Attribute| _ = node.attributes.entry(name.into()).or_insert(value);
        match node.op_type.as_str() {
            "Scatter" if self.crosses(11) => node.op_type = "ScatterElements".into(),
            "Split" if self.crosses(18) && node.inputs.get(1).is_none_or(String::is_empty) => {
                set("num_outputs", (node.outputs.len() as i64).into())
            }
            "RoiAlign" if self.crosses(16) => {
                set("coordinate_transformation_mode", "output_half_pixel".into())
            }
            "Softmax" | "LogSoftmax" | "Hardmax" if self.crosses(13) => self.softmax(node, input)?,
            "Upsample" | "Resize" if self.from < 11 && self.to >= 10 => self.resize(node, second),
            "TopK" if self.crosses(10) => {
                let count = node.int("k").context("its attribute `k` is not a constant")?;
                node.attributes.remove("k");
                set_input(node, 1, self.editor.ints(&[count]));
            }
            "BatchNormalization" if self.crosses(9) => _ = node.attributes.remove("spatial"),
            "GridSample" if self.crosses(20) => {
                let mode = node.string("mode").unwrap_or("linear").trim_start_matches("bi").to_owned();
                node.attributes.insert("mode".into(), mode.into());
            }
            "DFT" if self.crosses(20) => {
                let axis = Tensor::scalar(DType::I64, node.int("axis").unwrap_or(1));
                node.attributes.remove("axis");
                set_input(node, 2, self.editor.constant(axis));
            }
            "GroupNormalization" if self.crosses(21) => {
                let channels =
                    *input.and_then(|facts| facts.shape.get(1)).context("its channels are not known")?;
                let groups = node.int("num_groups").unwrap_or(1);
                let owners = self.editor.ints(
                    &(0..channels as i64).map(|channel| channel * groups / channels as i64).collect_vec(),
                );
                for parameter in node.inputs.iter_mut().skip(1) {
                    *parameter = self.editor.apply("Gather", [parameter, &owners]);
                }
            }
            "Scan" if self.crosses(9) => bail!("Scan was redefined in opset 9"),
            "Resize"
                if self.crosses(13)
                    && node.string("coordinate_transformation_mode") == Some("tf_half_pixel_for_nn") =>
            {
                bail!("tf_half_pixel_for_nn was removed in opset 13")
            }
            _ => {}
        }
        Ok(())
    }

    /// The old nearest neighbour is the one below when enlarging, and the one above when shrinking.
    fn resize(&mut self, node: &mut Node, scales: Option<&Facts>) {
        let scales = scales.and_then(|facts| facts.value.as_ref());
        let shrinks = scales.is_some_and(|scales| scales.scalars().all(|scale| scale.to_f64() <= 1.0));
        node.op_type = "Resize".into();
        if self.to >= 11 {
            let no_region = self.editor.constant(Tensor::from_fn(DType::F32, [0], |_| 0.into()));
            node.inputs.insert(node.inputs.len().min(1), no_region);
            node.attributes.insert("coordinate_transformation_mode".into(), "asymmetric".into());
            node.attributes.insert("nearest_mode".into(), if shrinks { "ceil" } else { "floor" }.into());
        }
    }

    /// The old ones work on the axis and all that follow it, and the new ones on the axis alone.
    fn softmax(&mut self, own: &mut Node, input: Option<&Facts>) -> Result<()> {
        let axis = own.int("axis").unwrap_or(1);
        own.attributes.insert("axis".into(), Attribute::Int(-1));
        if axis != -1 && input.is_none_or(|facts| axis + 1 != facts.shape.len() as i64) {
            let x = own.input(0).context("it has no input")?.to_owned();
            let mut on_rows = own.clone();
            on_rows.inputs = vec![self.editor.add(node("Flatten", [&x]).with("axis", axis))];
            let restored = [self.editor.add(on_rows), self.editor.apply("Shape", [&x])];
            *own = Node::new("Reshape", restored, own.outputs.clone());
        }
        Ok(())
    }
}
