//! How a logged run was set up. The log's own list of options counts first, and then its command line,
//! so a log that has lost either gives the same answer.

use std::collections::HashMap;
use truexec_tensor::{parse_dims, parse_named_dims};

use crate::load::{Arrivals, Load};
use truexec_summary::Transfers;
use truexec_summary::{Precision, TensorSummary};

#[derive(Default)]
pub(super) struct Setup {
    flags: HashMap<String, String>,
    printed: HashMap<&'static str, String>,
    /// `TensorRT 8.6.1` or `truexec 0.1.0`, from the banner.
    program: Option<String>,
}

impl Setup {
    /// Takes the flags from a banner or a typed command, whose dashes a web page may have merged.
    pub(super) fn read_command(&mut self, text: &str) {
        let words = text.split_whitespace().map(|word| word.trim_matches(['`', '"', '\\']));
        for flag in words.filter_map(|word| word.strip_prefix('-')) {
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            self.flags.insert(name.trim_start_matches('-').into(), value.trim_matches('"').into());
        }
        let version = |label: &str| Some(text.split_once(label)?.1.split_once(']')?.0);
        if let Some(ours) = version("[truexec v") {
            self.program = Some(format!("truexec {ours}"));
        } else if let Some(number) = version("[TensorRT v").and_then(|digits| digits.parse::<u32>().ok()) {
            // 8601 is 8.6.1, and 100300 is 10.3.0.
            let major = if number < 10_000 { 1000 } else { 10_000 };
            self.program =
                Some(format!("TensorRT {}.{}.{}", number / major, number % major / 100, number % 100));
        }
    }

    pub(super) fn read_setting(&mut self, name: &'static str, value: &str) {
        if !value.is_empty() {
            self.printed.insert(name, value.into());
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.flags.is_empty() && self.printed.is_empty()
    }

    pub(super) fn has(&self, flag: &str) -> bool {
        self.flags.contains_key(flag)
    }

    pub(super) fn value(&self, name: &str) -> Option<&str> {
        self.printed.get(name).or(self.flags.get(name)).map(String::as_str)
    }

    pub(super) fn count(&self, name: &str) -> Option<usize> {
        self.value(name)?.parse().ok().filter(|&count| count > 0)
    }

    pub(super) fn program(&self) -> String {
        let printed = || self.value("version").map(|version| format!("TensorRT {version}"));
        self.program.clone().or_else(printed).unwrap_or_default()
    }

    pub(super) fn is_ours(&self) -> bool {
        self.program().starts_with("truexec")
    }

    /// The path of the engine or the model. Caffe's `--model` holds only the weights.
    pub(super) fn model_path(&self) -> Option<&str> {
        ["loadEngine", "deploy", "uff", "onnx"].into_iter().find_map(|flag| self.value(flag))
    }

    /// The DLA core that was asked for. The options print `0(With GPU fallback)`, or nothing.
    pub(super) fn dla_core(&self) -> Option<usize> {
        self.value("useDLACore")?.split(['(', ' ']).next()?.parse().ok()
    }

    /// Whether the log shows a Caffe or UFF engine that was built for `--batch`. No other can run it.
    pub(super) fn has_implicit_batch(&self) -> bool {
        let is_old_format =
            self.has("deploy") || self.has("uff") || matches!(self.value("format"), Some("Caffe" | "UFF"));
        is_old_format && self.count("maxBatch").is_none_or(|most| self.count("batch") <= Some(most))
    }

    pub(super) fn asks_for(&self, precision: Precision) -> bool {
        let printed = self.value("precision").unwrap_or_default().to_lowercase();
        let by_best = self.has("best") && matches!(precision, Precision::Int8 | Precision::Fp16);
        by_best || self.has(precision.name()) || printed.contains(precision.name())
    }

    /// The narrow types that the flags allow, the narrowest first.
    pub(super) fn allowed(&self) -> Vec<Precision> {
        let narrow = [Precision::Fp8, Precision::Int8, Precision::Fp16, Precision::Bf16].into_iter();
        narrow.filter(|&precision| !self.has("stronglyTyped") && self.asks_for(precision)).collect()
    }

    /// The narrowest type that the build was allowed. A loaded engine's is unknown, whatever is printed.
    pub(super) fn requested(&self) -> Option<Precision> {
        self.allowed().first().copied().filter(|_| self.value("loadEngine").is_none())
    }

    pub(super) fn load(&self) -> Load {
        let program = self.program();
        let major =
            program.strip_prefix("TensorRT ").and_then(|version| version.split('.').next()?.parse().ok());
        let is_eleven = major >= Some(11) || self.has("noCudaGraph") || self.has("includeDataTransfers");
        let enabled =
            |name: &str, otherwise: bool| self.value(name).map_or(otherwise, |value| value == "Enabled");
        let copies = if is_eleven { self.has("includeDataTransfers") } else { !self.has("noDataTransfers") };
        let idle_ms = self.value("idleTime").and_then(|text| text.trim_end_matches("ms").parse().ok());
        let is_serial = self.value("exposeDMA").is_some_and(|value| value != "Disabled");
        Load {
            streams: self.streams().unwrap_or(1),
            arrivals: if is_serial { Arrivals::Serial } else { Arrivals::Pipelined },
            idle_ms: idle_ms.filter(|ms: &f64| ms.is_finite() && *ms > 0.0).unwrap_or(0.0),
            transfers: if enabled("transfers", copies) { Transfers::Pinned } else { Transfers::None },
            cuda_graph: enabled(
                "graph",
                if is_eleven { !self.has("noCudaGraph") } else { self.has("useCudaGraph") },
            ),
            ..Load::default()
        }
    }

    pub(super) fn streams(&self) -> Option<usize> {
        self.count("infStreams").or(self.count("streams"))
    }

    pub(super) fn shapes(&self) -> Vec<TensorSummary> {
        let text = self.value("shapes").or(self.value("optShapes")).unwrap_or_default();
        let shapes = parse_named_dims(text).unwrap_or_default();
        shapes.into_iter().map(|(name, shape)| TensorSummary::new(name, "", shape)).collect()
    }
}

/// An input from its name and sizes, such as `1x3x224x224`.
pub(super) fn input(name: &str, sizes: &str) -> Option<TensorSummary> {
    Some(TensorSummary::new(name.trim().trim_matches(['\'', '\\']), "", parse_dims(sizes)?))
}

/// The last part of a path from any system.
pub(super) fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}
