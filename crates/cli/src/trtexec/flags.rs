//! Every flag of trtexec 7.2 to 11.1, and what becomes of it here. The parser, the help text and
//! docs/trtexec.md all come from this table.

use super::values::Grammar::{self, *};
use Effect::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Honoured,
    /// Accepted, with a note that gives the reason.
    Noted,
    /// An error that gives the reason.
    Refused,
}

/// The names of flags that are treated alike, their value, their effect, and what they do or why they do not.
pub struct Flags(pub &'static str, pub Grammar, pub Effect, pub &'static str);

pub struct Section {
    pub title: &'static str,
    /// Whether its flags only bear on a build, and so not on an engine that is loaded.
    pub is_for_build: bool,
    pub flags: &'static [Flags],
}

/// Flags that only trtexec 11 has. Any of them selects its defaults.
pub const ONLY_IN_11: &str = "noCudaGraph includeDataTransfers noSpinWait loadRefOutputs refPair accuracyThreshold \
    accuracyAlgorithm atol rtol tuneBuildRoutes tuneBuildRouteFile tuningSearch tuningCacheFile tuningTimeOut setBuildRoute";

/// Flags that start a group, with the flags that each group may have again.
pub const GROUPS: [(&str, &str); 2] =
    [("profile", "minShapes optShapes maxShapes"), ("refPair", "loadInputs loadRefOutputs")];

/// The flag of this name, with its section.
pub fn find(name: &str) -> Option<(&'static Section, &'static Flags)> {
    all().find(|(_, flags)| flags.names().any(|known| known == name))
}

pub fn all() -> impl Iterator<Item = (&'static Section, &'static Flags)> {
    SECTIONS.iter().flat_map(|section| section.flags.iter().map(move |flags| (section, flags)))
}

impl Flags {
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.0.split_whitespace()
    }
}

const TUNER: &str = "the tuner always times its own kernels, and checks each winner";
const PORTABLE: &str = "an engine opens in later releases and on other GPUs as it is";

#[rustfmt::skip]
pub const SECTIONS: &[Section] = &[
    Section { title: "Model and shapes", is_for_build: false, flags: &[
        Flags("onnx", File, Honoured, "the model to build"),
        Flags("saveEngine", File, Honoured, "writes a truexec engine, which TensorRT cannot load"),
        Flags("loadEngine", File, Honoured, "loads a truexec engine"),
        Flags("shapes", Shapes, Honoured, "the shapes to run at; by default those of --optShapes"),
        Flags("optShapes", Shapes, Honoured, "the shapes to tune for; by default those of --maxShapes, or else --minShapes"),
        Flags("useProfile", Count, Honoured, "runs at the --optShapes of this profile"),
        Flags("batch", Count, Honoured, "sets a free batch size; an error if the engine runs any other"),
        Flags("device", Text("N|cpu"), Honoured, "the GPU; with none present it warns and takes the CPU"),
        Flags("skipInference buildOnly", Switch, Honoured, "stops once the engine is built or loaded"),
        Flags("noBuilderCache noCompilationCache", Switch, Honoured, "neither reads nor writes the cache of kernels and timings"),
        Flags("maxBatch explicitBatch", Any, Noted, "the batch is always part of the shapes"),
        Flags("deploy model output uff uffInput uffNHWC", Any, Refused, "Caffe and UFF models are not read; export to ONNX"),
    ]},
    Section { title: "Build", is_for_build: true, flags: &[
        Flags("minShapes maxShapes", Shapes, Honoured, "the range of shapes that the engine accepts; by default those of --optShapes"),
        Flags("profile", Count, Honoured, "starts a profile. The engine accepts the range that spans all of them"),
        Flags("functions", File, Honoured, "not trtexec's: ONNX functions that define custom operators, in place of plugins"),
        Flags("inputIOFormats outputIOFormats", Formats, Honoured, "casts inputs or outputs to these types; only the layout chw, and no int8"),
        Flags("memPoolSize", Pools, Noted, "kernels need no workspace beyond the engine's own memory"),
        Flags("workspace", Size, Noted, "kernels need no workspace beyond the engine's own memory"),
        Flags("builderOptimizationLevel tilingOptimizationLevel avgTiming minTiming maxTactics l2LimitForTiling", Integer, Noted, TUNER),
        Flags("tacticSources tuneBuildRoutes tuneBuildRouteFile tuningSearch tuningCacheFile tuningTimeOut setBuildRoute", Text("VALUE"), Noted, TUNER),
        Flags("heuristic errorOnTimingCacheMiss", Switch, Noted, TUNER),
        Flags("saveAllEngines dryRun continue helpBuildRoute tuningResultFile", Any, Refused, "there is no search over builder knobs; see `truexec sweep`"),
        Flags("timingCacheFile", File, Noted, "timings are always cached, in the folder that TRUEXEC_CACHE names"),
        Flags("profilingVerbosity nvtxMode", OneOf("layer_names_only|detailed|none|default|verbose"), Noted, "an engine always keeps its layers' details"),
        Flags("sparsity", OneOf("disable|enable|force"), Noted, "weights always run as dense, and are never rewritten"),
        Flags("maxAuxStreams", Integer, Noted, "the engine orders its kernels by itself"),
        Flags("preview decomposableAttentions", Text("NAMES"), Noted, "it steers a part of TensorRT that does not exist here"),
        Flags("directIO distributiveIndependence monitorMemory nativeInstanceNorm ni", Switch, Noted, "it steers a part of TensorRT that does not exist here"),
        Flags("markDebug markUnfusedTensorsAsDebugTensors", Any, Noted, "`truexec extract` makes any tensor an output"),
    ]},
    Section { title: "Precision", is_for_build: true, flags: &[
        Flags("fp16 bf16", Switch, Honoured, "runs GEMMs in this type; with both, in FP16"),
        Flags("int8 best", Switch, Honoured, "INT8, with FP16 for the rest. Without Q/DQ nodes or --calib the scales are invented, and the engine is marked unfit for use"),
        Flags("fp8", Switch, Honoured, "the same for FP8"),
        Flags("calib", File, Honoured, "takes the INT8 scales from a TensorRT calibration cache, or calibrates on the samples of an .npz file or a folder. With --fp16, samples show which tensors would overflow"),
        Flags("noTF32", Switch, Honoured, "keeps an FP32 model in FP32; otherwise sm_80 and later use TF32"),
        Flags("stronglyTyped", Switch, Honoured, "keeps the model's own types, and cancels the flags above with a warning"),
        Flags("layerPrecisions", Pairs, Honoured, "pins nodes to fp32, fp16 or bf16, whatever --precisionConstraints says"),
        Flags("precisionConstraints", OneOf("none|prefer|obey"), Noted, "a pin is always obeyed, or the build fails"),
        Flags("layerOutputTypes", Pairs, Noted, "a node's result is stored in the precision that it runs in"),
        Flags("int4 explicitPrecision", Switch, Noted, "a model's own Q/DQ nodes are always followed"),
        Flags("minShapesCalib optShapesCalib maxShapesCalib calibProfile", Text("VALUE"), Noted, "`truexec quantize` calibrates, on data of any shape"),
    ]},
    Section { title: "Inference", is_for_build: false, flags: &[
        Flags("loadInputs", Pairs, Honoured, "raw, .npy or .pb files. Other inputs are generated, and valid for the model"),
        Flags("warmUp", Number, Honoured, "milliseconds of warm-up (200)"),
        Flags("duration", Duration, Honoured, "the minimum seconds to measure (3); -1 is until Ctrl-C"),
        Flags("iterations", Count, Honoured, "the minimum queries of each stream (10)"),
        Flags("sleepTime", Number, Honoured, "milliseconds to wait before the start"),
        Flags("idleTime", Number, Honoured, "milliseconds to wait after each query"),
        Flags("infStreams streams", Count, Honoured, "execution contexts that run side by side (1)"),
        Flags("exposeDMA", Switch, Honoured, "one query in flight instead of two"),
        Flags("useCudaGraph noCudaGraph", Switch, Honoured, "whether the kernels are launched as one CUDA graph (10.x: no; 11: yes)"),
        Flags("noDataTransfers includeDataTransfers", Switch, Honoured, "whether each query copies its inputs and outputs (10.x: yes; 11: no)"),
        Flags("threads", Switch, Noted, "each stream always has its own thread"),
        Flags("useSpinWait noSpinWait", Switch, Noted, "times come from device events, however the host waits"),
        Flags("separateProfileRun", Switch, Noted, "layers are always timed in a run of their own"),
        Flags("useManagedMemory", Switch, Noted, "inputs and outputs are in pinned and device memory"),
        Flags("allocationStrategy", OneOf("static|profile|runtime"), Noted, "memory is allocated for the shapes in use"),
        Flags("persistentCacheRatio", Number, Noted, "no part of L2 is set aside"),
        Flags("timeDeserialize", Switch, Noted, "the time to load an engine is always printed"),
        Flags("saveDebugTensors saveAllDebugTensors", Any, Refused, "make the tensor an output with `truexec extract`, and use --exportOutput"),
    ]},
    Section { title: "Accuracy", is_for_build: false, flags: &[
        Flags("loadRefOutputs", Pairs, Honoured, "the outputs to compare with"),
        Flags("refPair", Count, Honoured, "starts a pair of --loadInputs and --loadRefOutputs"),
        Flags("accuracyThreshold", Number, Honoured, "the loss from which the run fails"),
        Flags("accuracyAlgorithm", OneOf("l0|l1|l2|lInf|cos"), Honoured, "how the loss is measured (l0)"),
        Flags("atol rtol", Number, Honoured, "the tolerances of l0 (1e-5)"),
    ]},
    Section { title: "Reporting", is_for_build: false, flags: &[
        Flags("help", Switch, Honoured, "prints these flags"),
        Flags("verbose dumpLayerInfo", Switch, Honoured, "prints each kernel with its precision and tactic"),
        Flags("avgRuns", Count, Honoured, "the queries in each line of the trace (10)"),
        Flags("percentile", Percentiles, Honoured, "the percentiles of the summary (90,95,99)"),
        Flags("dumpOutput", Switch, Honoured, "prints the outputs"),
        Flags("dumpProfile", Switch, Honoured, "prints each kernel's time"),
        Flags("dumpOptimizationProfile", Switch, Honoured, "prints the range of shapes"),
        Flags("dumpRawBindingsToFile", Switch, Honoured, "writes each input and output to a .raw file in the working folder"),
        Flags("exportTimes exportOutput exportProfile exportLayerInfo", File, Honoured, "writes trtexec's JSON, always valid: a value that is not finite is null"),
        Flags("json html", File, Honoured, "not in trtexec: writes the report of `truexec bench`"),
    ]},
    Section { title: "Tied to TensorRT", is_for_build: false, flags: &[
        Flags("plugins staticPlugins dynamicPlugins setPluginsToSerialize safetyPlugins", Any, Refused, "TensorRT's plugins cannot be loaded; `truexec inspect` lists the operators that need one, and --functions defines them"),
        Flags("ignoreParsedPluginLibs pluginInstanceNorm pi enablePluginOverride", Switch, Noted, "there are no plugins"),
        Flags("useDLACore buildDLAStandalone layerDeviceTypes uint8AsymmetricQuantizationDLA reportCapabilityDLA adjustForDLA", Any, Refused, "only TensorRT can drive a DLA; leave it out to run on the GPU"),
        Flags("allowGPUFallback", Switch, Noted, "nothing runs on a DLA"),
        Flags("safe consistency restricted dumpKernelText remoteAutoTuningConfig cpuOnly", Any, Refused, "this is not TensorRT's safety runtime"),
        Flags("versionCompatible vc excludeLeanRuntime", Switch, Noted, PORTABLE),
        Flags("hardwareCompatibilityLevel runtimePlatform useRuntime leanDLLPath", Text("VALUE"), Noted, PORTABLE),
        Flags("tempdir tempfileControls asyncFileReader", Any, Noted, "an engine is mapped from its own file"),
        Flags("getPlanVersionOnly", Switch, Refused, "`truexec inspect ENGINE` tells an engine's origin"),
        Flags("refit dumpRefit timeRefit", Switch, Noted, "weights are changed by building again, which the cache makes quick"),
        Flags("refitFromOnnx stripWeights stripAllWeights weightless", Any, Refused, "an engine always holds its weights; build it again to change them"),
        Flags("allowWeightStreaming weightStreamingBudget", Any, Noted, "all weights stay on the device"),
    ]},
];
