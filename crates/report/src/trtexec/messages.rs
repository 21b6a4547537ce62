//! Finds the messages that matter in a line of a log, whatever stands before them.
//!
//! A message is known by its opening words. The time stamp and the severity before it may be whole,
//! damaged, missing, or behind a CI system's own prefix; and a pasted log may have lost its line breaks.

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Latency,
    Enqueue,
    CopyIn,
    Compute,
    CopyOut,
    /// Up to 8.2. It includes the wait behind the previous query, so it is not used.
    EndToEnd,
}

/// What a message is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Topic {
    Started,
    /// A command as typed at a prompt.
    Typed,
    Ended,
    Failed,
    Error,
    /// A line of the options or of the device's description, kept under the name of a flag.
    Setting(&'static str),
    InputShape,
    InputBinding,
    InventedScales,
    ExplicitScales,
    /// A warning that work runs wider than was asked.
    Fallback,
    /// A line of a verbose build.
    Layer,
    /// A line of `--dumpLayerInfo`.
    DumpedLayer,
    /// In a build for the DLA, a layer that was left to the GPU.
    GpuLayer,
    FlopsShare,
    Queries,
    Average,
    Omitted,
    Throughput,
    WallTime,
    TotalCompute,
    /// From 8.0, a stage's figures on one line.
    Figures(Stage),
    /// In 7.x, a heading, and then a line for each figure.
    Heading(Stage),
    Figure,
    Profile,
}

const OPENINGS: &[(&str, Topic)] = {
    use Topic::*;
    &[
        ("RUNNING TensorRT.trtexec", Started),
        ("RUNNING truexec", Started),
        ("trtexec -", Typed),
        ("trtexec.exe -", Typed),
        ("PASSED TensorRT.trtexec", Ended),
        ("PASSED truexec", Ended),
        ("FAILED TensorRT.trtexec", Failed),
        ("FAILED truexec", Failed),
        ("[E] ", Error),
        ("Format:", Setting("format")),
        ("Model:", Setting("onnx")),
        ("Prototxt:", Setting("deploy")),
        ("DLACore:", Setting("useDLACore")),
        ("Idle time:", Setting("idleTime")),
        ("ExposeDMA:", Setting("exposeDMA")),
        ("Load engine:", Setting("loadEngine")),
        ("Max batch:", Setting("maxBatch")),
        ("Precision:", Setting("precision")),
        ("Batch:", Setting("batch")),
        ("Streams:", Setting("infStreams")),
        ("Inference Streams:", Setting("infStreams")),
        ("Data transfers:", Setting("transfers")),
        ("CUDA Graph:", Setting("graph")),
        ("Selected Device:", Setting("deviceName")),
        ("Back end:", Setting("backEnd")),
        ("Samples per query:", Setting("samples")),
        ("TensorRT version:", Setting("version")),
        ("Export timing to JSON file:", Setting("exportTimes")),
        ("Export profile to JSON file:", Setting("exportProfile")),
        ("Input inference shape:", InputShape),
        ("Input inference shape :", InputShape),
        ("Created input binding for ", InputBinding),
        ("Input binding for ", InputBinding),
        ("Calibrator is not being used", InventedScales),
        ("UNFIT FOR USE", InventedScales),
        ("Calibrator won't be used in explicit", ExplicitScales),
        ("Half2 support requested on hardware without", Fallback),
        ("FP16 support requested on hardware without", Fallback),
        ("Int8 support requested on hardware without", Fallback),
        ("Missing scale and zero-point for tensor", Fallback),
        ("Missing dynamic range for tensor", Fallback),
        ("No implementation of layer", Fallback),
        ("No implementation obeys", Fallback),
        ("Warning: no implementation of", Fallback),
        ("Invalid usage, setting ", Fallback),
        ("Layer(", Layer),
        ("Name: ", DumpedLayer),
        ("[GpuLayer] ", GpuLayer),
        ("FLOPs by precision:", FlopsShare),
        ("Timing trace has ", Queries),
        ("Average on ", Average),
        ("... Omitting ", Omitted),
        ("Throughput:", Throughput),
        ("throughput:", Throughput),
        ("Total Host Walltime:", WallTime),
        ("walltime:", WallTime),
        ("Total GPU Compute Time:", TotalCompute),
        ("total compute time:", TotalCompute),
        ("Latency:", Figures(Stage::Latency)),
        ("End-to-End Host Latency:", Figures(Stage::EndToEnd)),
        ("Enqueue Time:", Figures(Stage::Enqueue)),
        ("H2D Latency:", Figures(Stage::CopyIn)),
        ("GPU Compute Time:", Figures(Stage::Compute)),
        ("D2H Latency:", Figures(Stage::CopyOut)),
        ("Host Latency", Heading(Stage::Latency)),
        ("Host latency", Heading(Stage::Latency)),
        ("Enqueue Time", Heading(Stage::Enqueue)),
        ("GPU Compute", Heading(Stage::Compute)),
        ("min:", Figure),
        ("max:", Figure),
        ("mean:", Figure),
        ("median:", Figure),
        ("percentile:", Figure),
        ("=== Profile (", Profile),
    ]
};

static FINDER: LazyLock<AhoCorasick> = LazyLock::new(|| {
    let openings = OPENINGS.iter().map(|(opening, _)| opening);
    AhoCorasick::builder()
        .match_kind(MatchKind::LeftmostLongest)
        .build(openings)
        .expect("the openings are few")
});

pub(super) struct Message<'a> {
    pub(super) topic: Topic,
    pub(super) opening: &'static str,
    /// What follows the opening.
    pub(super) rest: &'a str,
}

/// Whether any message can be in the line. Nearly every line of a verbose log fails this one quick test.
pub(super) fn may_be_in(line: &str) -> bool {
    FINDER.is_match(line)
}

/// The line, cut before each time stamp: `[06/10/2021-07:04:39]`.
pub(super) fn entries(line: &str) -> impl Iterator<Item = &str> {
    let is_stamp =
        |text: &[u8]| text.len() > 20 && (text[3], text[6], text[11], text[20]) == (b'/', b'/', b'-', b']');
    let stamps =
        memchr::memchr_iter(b'[', line.as_bytes()).filter(move |&at| is_stamp(&line.as_bytes()[at..]));
    stamps.chain([line.len()]).scan(0, |start, end| Some(&line[std::mem::replace(start, end)..end]))
}

/// What follows an entry's severity and `[TRT]`, if it has them.
pub(super) fn after_severity(entry: &str) -> Option<&str> {
    let (at, tag) =
        ["[I]", "[W]", "[V]", "[E]"].iter().filter_map(|tag| Some((entry.find(tag)?, tag))).min()?;
    let text = entry[at + tag.len()..].trim_start();
    Some(text.strip_prefix("[TRT]").unwrap_or(text))
}

pub(super) fn recognize(entry: &str) -> Option<Message<'_>> {
    FINDER.find_iter(entry).find_map(|found| {
        let (opening, topic) = OPENINGS[found.pattern()];
        let (before, rest) = (&entry[..found.start()], entry[found.end()..].trim());
        let opens_message = match after_severity(before) {
            Some(between) => !between.contains(char::is_alphanumeric),
            None => !before.ends_with(char::is_alphanumeric),
        };
        let fits = match topic {
            Topic::Heading(_) => !rest.contains(char::is_alphanumeric),
            Topic::Figures(_) => rest.starts_with("min"),
            Topic::DumpedLayer => rest.contains(", LayerType: "),
            _ => true,
        };
        (opens_message && fits).then_some(Message { topic, opening, rest })
    })
}

/// The number that follows `label`, provided that `unit` follows it: a line cut short gives nothing.
pub(super) fn number_between(text: &str, label: &str, unit: &str) -> Option<f64> {
    let text = text.split_once(label)?.1.trim_start();
    let end = text.find(|character: char| !character.is_ascii_digit() && !".e+-".contains(character))?;
    let number: f64 = text[..end].parse().ok()?;
    (text[end..].trim_start().starts_with(unit) && number.is_finite() && number >= 0.0).then_some(number)
}
