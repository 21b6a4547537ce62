//! What a remedy can name, and how a front end says it.

/// An option of a build, whatever a front end calls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the option of `truexec build` that has its name")]
pub enum Opt {
    Device,
    Precision,
    MaxError,
    Shapes,
    Dims,
    Inputs,
    MinShapes,
    MaxShapes,
    Prepare,
    Pad,
    Pins,
    Architecture,
    MemoryLimit,
    Functions,
    Calib,
    SyntheticScales,
    Calibrator,
    Smoothing,
    Include,
    Exclude,
    /// The outputs that feed back to inputs.
    State,
    /// The positions that a decoder's cache has room for.
    Capacity,
    SkipPadding,
}

impl Opt {
    /// Its name in Rust, in Python and in a server's configuration.
    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Precision => "precision",
            Self::MaxError => "max_error",
            Self::Shapes => "shapes",
            Self::Dims => "dims",
            Self::Inputs => "inputs",
            Self::MinShapes => "min_shapes",
            Self::MaxShapes => "max_shapes",
            Self::Prepare => "prepare",
            Self::Pad => "pad",
            Self::SkipPadding => "skip_padding",
            Self::Pins => "pins",
            Self::Architecture => "architecture",
            Self::MemoryLimit => "memory_limit",
            Self::Functions => "functions",
            Self::Calib => "calib",
            Self::SyntheticScales => "synthetic_scales",
            Self::Calibrator => "calibrator",
            Self::Smoothing => "smoothing",
            Self::Include => "include",
            Self::Exclude => "exclude",
            Self::State => "state",
            Self::Capacity => "capacity",
        }
    }
}

/// A step that makes another model of one that cannot be built as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tool {
    /// Changing the model's batch size.
    Rebatch {
        /// The new one.
        batch: usize,
    },
    /// Keeping only the first part of the model.
    Extract {
        /// The tensors that become its outputs.
        to: Vec<String>,
    },
    /// Giving the model Q/DQ nodes.
    Quantize {
        /// The name of their 8-bit type.
        precision: String,
    },
}

/// How a front end names things to its users. The defaults are [`Neutral`].
pub trait Spelling {
    /// Whether it has this option. One that it lacks is left out of a choice among several.
    fn offers(&self, _option: Opt) -> bool {
        true
    }

    /// An option, with `value` if the remedy has one.
    fn option(&self, option: Opt, value: Option<&str>) -> String {
        let value = value.map(|value| format!(" = {value}")).unwrap_or_default();
        format!("the option {}{value}", option.name())
    }

    /// A tool.
    fn tool(&self, tool: &Tool) -> String {
        match tool {
            Tool::Rebatch { batch } => format!("`truexec rebatch`, to {batch}"),
            Tool::Extract { to } => format!("`truexec extract`, up to `{}`", to.join("`, `")),
            Tool::Quantize { precision } => format!("`truexec quantize`, to {precision}"),
        }
    }
}

/// Options by their [names](Opt::name): for Rust, for string options, and for what is stored in files.
#[derive(Clone, Copy, Debug)]
pub struct Neutral;

impl Spelling for Neutral {}
