//! An inspection laid out for a terminal.

use crate::console::MAX_NAMED;
use anyhow::Result;
use indicatif::{DecimalBytes, HumanCount};
use itertools::Itertools;
use std::fmt::Display;
use std::path::Path;
use truexec_engine::{EngineFile, PlanSummary, SkippedPadding, StoredCoverage};
use truexec_model::{Inspection, Port};
use truexec_report::printable;
use truexec_tensor::Dims;
use truexec_tensor::fold_names;

/// How many names a line gives before it only counts them, and how much of a metadata value.
const MAX_CHARACTERS: usize = 80;

/// Its type and its declared sizes, with what they come to if they are not all numbers.
pub fn describe_port(port: &Port) -> String {
    let settled = port.shape.as_ref().map(|shape| Dims(shape).to_string());
    let is_symbolic = |dims: &&Vec<String>| dims.iter().any(|dim| dim.parse::<usize>().is_err());
    let sizes = match (port.declared.as_ref().filter(is_symbolic), settled) {
        (Some(dims), Some(settled)) => format!("{} = {settled}", dims.join(" x ")),
        (Some(dims), None) => dims.join(" x "),
        (None, settled) => {
            settled.or(port.declared.as_ref().map(|dims| dims.join("x"))).unwrap_or("of unknown shape".into())
        }
    };
    format!("{} {sizes}", port.dtype)
}

fn some_of(names: &[String]) -> String {
    truexec_report::some_of(names, MAX_NAMED)
}

fn flops(count: u64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    match units.iter().find(|(unit, _)| count as f64 >= *unit) {
        Some((unit, prefix)) => format!("{:.2} {prefix}FLOP", count as f64 / unit),
        None => format!("{count} FLOP"),
    }
}

#[derive(Default)]
pub struct Page(Vec<String>);

impl Page {
    pub fn text(&self) -> String {
        self.0.iter().map(|line| printable(line.trim_end())).join("\n")
    }

    /// Lines beside a heading. With no lines there is no heading.
    fn section(&mut self, heading: &str, lines: impl IntoIterator<Item = impl Display>) {
        let headings = [heading].into_iter().chain(std::iter::repeat(""));
        self.0.extend(headings.zip(lines).map(|(heading, line)| format!("  {heading:<13}{line}")));
    }

    fn table<const N: usize>(&mut self, heading: &str, rows: impl IntoIterator<Item = [String; N]>) {
        let rows = rows.into_iter().collect_vec();
        let width = |column: usize| {
            rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(MAX_CHARACTERS)
        };
        let widths = (0..N).map(width).collect_vec();
        self.section(
            heading,
            rows.iter()
                .map(|row| row.iter().zip(&widths).map(|(cell, width)| format!("{cell:<width$}")).join("  ")),
        );
    }

    fn ports(&mut self, inspection: &Inspection) {
        for (heading, ports) in [("inputs", &inspection.inputs), ("outputs", &inspection.outputs)] {
            let families = fold_names(ports.iter().map(|port| (&port.name, describe_port(port))));
            self.table(heading, families.into_iter().map(|family| [family.to_string(), family.detail]));
        }
        let shortened = |value: &str| match value.char_indices().nth(MAX_CHARACTERS) {
            Some((end, _)) => format!("{}...", &value[..end]),
            None => value.into(),
        };
        self.table(
            "metadata",
            inspection.metadata.iter().map(|(key, value)| [key.clone(), shortened(value)]),
        );
    }

    pub fn model(&mut self, path: &Path, inspection: &Inspection, lists_nodes: bool) {
        let Inspection { producer, ir_version, operators, quantization, blockers, .. } = inspection;
        let opsets =
            inspection.opsets.iter().map(|(domain, version)| format!("{domain} {version}")).join(", ");
        let producer = if producer.is_empty() { String::new() } else { format!(" from {producer}") };
        self.0.push(format!("{}: an ONNX model{producer}; IR {ir_version}; {opsets}", path.display()));
        self.ports(inspection);

        let weights = inspection
            .weight_bytes
            .iter()
            .map(|(dtype, &bytes)| format!(", {} of {dtype}", DecimalBytes(bytes)));
        self.section("parameters", [format!("{}{}", HumanCount(inspection.parameters), weights.format(""))]);
        let costly = operators.iter().filter(|operator| operator.flops > 0);
        self.section(
            "work",
            inspection.flops.map(|total| {
                let shares = costly.map(|operator| {
                    format!(", {:.0}% {}", 100.0 * operator.flops as f64 / total as f64, operator.name)
                });
                format!("{} in GEMMs{}", flops(total), shares.format(""))
            }),
        );
        let uses =
            operators.iter().map(|operator| format!("{} {}", operator.count, operator.name)).collect_vec();
        self.section("operators", uses.chunks(7).map(|line| line.join(", ")));

        let counts =
            format!("{} Q and {} DQ nodes", quantization.quantize_nodes, quantization.dequantize_nodes);
        let coverage = match quantization.flops_share {
            None | Some(0.0) if quantization.quantize_nodes + quantization.dequantize_nodes == 0 => {
                "none".into()
            }
            None => counts,
            Some(share) => format!("{:.0}% of the work; {counts}", 100.0 * share),
        };
        let packed = quantization.packed.iter().map(|packed| {
            let (share, tensors) =
                (100.0 * packed.weights as f64 / inspection.parameters as f64, packed.tensors);
            let (bits, size) = (packed.bits, packed.block_size);
            format!("{share:.0}% of the parameters in {bits} bits: {tensors} tensors, in blocks of {size}")
        });
        let is_weight_only = !quantization.packed.is_empty() && quantization.quantize_nodes == 0;
        let coverage = (!is_weight_only).then_some(coverage);
        let floats = (!quantization.float_nodes.is_empty())
            .then(|| format!("left in float: {}", some_of(&quantization.float_nodes)));
        self.section("quantized", coverage.into_iter().chain(packed).chain(floats));
        let hazards = inspection
            .fp16_hazards
            .iter()
            .map(|hazard| format!("{}: {}", hazard.message, some_of(&hazard.nodes)));
        let comfort = (!inspection.fp16_hazards.is_empty())
            .then(|| "truexec computes these in FP32 at any precision".into());
        self.section("FP16 hazards", hazards.chain(comfort));
        let segment = &inspection.cpu_segment;
        self.section(
            "on the CPU",
            (!segment.is_empty()).then(|| format!("shapes depend on data in {}", some_of(segment))),
        );

        let by_reason = blockers.iter().into_group_map_by(|blocker| (&blocker.operator, &blocker.reason));
        self.section(
            "blockers",
            by_reason.into_iter().sorted_by_key(|(key, _)| *key).map(|((operator, reason), group)| {
                format!(
                    "{operator} ({}): {reason}",
                    some_of(&group.iter().map(|blocker| blocker.node.clone()).collect_vec())
                )
            }),
        );
        self.section("blockers", (blockers.is_empty() && inspection.flops.is_some()).then_some("none"));
        let is_unknown =
            inspection.blockers.iter().any(|blocker| blocker.reason == "the operator is not supported");
        self.section(
            "to define",
            is_unknown.then_some("write the operators as ONNX functions, and add --functions FILE"),
        );
        let cut = (!inspection.cut_at.is_empty()).then(|| inspection.cut_at.join(","));
        self.section(
            "to cut",
            cut.map(|cut| format!("truexec extract '{}' -o part.onnx --to '{cut}'", path.display())),
        );
        let results = |ports: &[Port]| {
            ports.iter().map(|port| format!("{}: {}", port.name, describe_port(port))).join("; ")
        };
        self.table(
            "nodes",
            inspection
                .nodes
                .iter()
                .filter(|_| lists_nodes)
                .map(|node| [node.name.clone(), results(&node.outputs)]),
        );
    }

    pub fn engine(
        &mut self,
        path: &Path,
        engine: &EngineFile,
        inspection: &Inspection,
        lists_kernels: bool,
    ) -> Result<()> {
        let (origin, options, plan) = (engine.origin(), engine.options()?, engine.summary());
        self.0.push(format!(
            "{}: an engine from truexec {}, built on {}",
            path.display(),
            origin.release,
            plan.device.name
        ));
        let source = origin.source.map_or("a model in memory".into(), |source| source.display().to_string());
        self.section("source", [source, format!("hash {}", origin.source_hash)]);
        self.ports(inspection);
        let (min, max) = (&options.min_shapes, &options.max_shapes);
        if min != max {
            self.section("shapes", [format!("from {min:#} to {max:#}")]);
            self.section("prepared", super::prepared_shapes(&options).map(|shapes| format!("{shapes:#}")));
            self.coverage(engine.coverage());
        }
        self.section(
            "padding",
            plan.skipped_padding.map(|sides| match sides {
                SkippedPadding::Right => "skipped on the right",
                _ => "skipped on both sides",
            }),
        );
        self.section(
            "requested",
            [plan.requested.map_or("the file's own types", |precision| precision.name())],
        );
        self.section("pins", options.pins.iter().map(|(node, precision)| format!("{node}={precision}")));
        self.plan(plan, lists_kernels);
        Ok(())
    }

    fn coverage(&mut self, coverage: Option<StoredCoverage>) {
        let Some(StoredCoverage { buckets, compiling }) = coverage else {
            return self.section(
                "compiles",
                ["the plans for its range, whenever it is loaded; build it again to keep them"],
            );
        };
        self.section("buckets", (!buckets.is_empty()).then(|| format!("up to {}", buckets.join("; "))));
        self.section("compiles", [compiling.unwrap_or("nothing: every shape of the range is ready".into())]);
    }

    fn plan(&mut self, plan: &PlanSummary, lists_kernels: bool) {
        let shares = plan
            .flops_share()
            .into_iter()
            .map(|(precision, share)| format!(", {:.0}% {precision}", 100.0 * share));
        self.section("executed", [format!("{}{}", flops(plan.flops()), shares.format(""))]);
        let wider = plan
            .kernels
            .iter()
            .filter_map(|kernel| Some((kernel.wider_because.as_ref()?, kernel.nodes.first()?.clone())));
        self.section(
            "wider",
            wider
                .into_group_map()
                .into_iter()
                .sorted()
                .map(|(reason, nodes)| format!("{}: {reason}", some_of(&nodes))),
        );
        let (weights, arena) = (DecimalBytes(plan.weight_bytes), DecimalBytes(plan.arena_bytes));
        self.section("memory", [format!("{weights} of weights, and {arena} for each context")]);
        let kinds = plan.kernels.iter().counts_by(|kernel| kernel.kind.name()).into_iter().sorted();
        self.section(
            "kernels",
            [format!(
                "{}: {}",
                plan.kernels.len(),
                kinds.map(|(kind, count)| format!("{count} {kind}")).join(", ")
            )],
        );
        let deferred = plan
            .kernels
            .iter()
            .filter(|kernel| kernel.is_host_segment())
            .flat_map(|kernel| kernel.nodes.clone())
            .collect_vec();
        self.section(
            "on the CPU",
            (!deferred.is_empty()).then(|| format!("shapes depend on data in {}", some_of(&deferred))),
        );
        self.section(
            "warning",
            plan.synthetic_scales.then_some("its 8-bit scales are made up: it is good for timing only"),
        );
        self.table(
            "plan",
            plan.kernels.iter().filter(|_| lists_kernels).map(|kernel| {
                [
                    kernel.name.clone(),
                    kernel.precision.to_string(),
                    flops(kernel.flops),
                    kernel.tactic.clone(),
                    some_of(&kernel.nodes),
                ]
            }),
        );
    }
}
