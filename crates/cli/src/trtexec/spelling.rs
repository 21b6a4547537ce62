//! How trtexec's mode spells what a library's remedy names. It advises no flag that it would refuse.

use crate::flags::{Flags, for_shell};
use truexec_error::{Opt, Spelling, Tool};

pub struct TrtexecFlags;

/// trtexec's flag for an option, if it has one.
fn flag(option: Opt) -> Option<&'static str> {
    Some(match option {
        Opt::Device => "device",
        Opt::Shapes => "shapes",
        Opt::MinShapes => "minShapes",
        Opt::MaxShapes => "maxShapes",
        Opt::Inputs => "loadInputs",
        Opt::Pins => "layerPrecisions",
        Opt::Calib => "calib",
        Opt::Functions => "functions",
        _ => return None,
    })
}

impl Spelling for TrtexecFlags {
    fn offers(&self, option: Opt) -> bool {
        flag(option).is_some()
    }

    fn option(&self, option: Opt, value: Option<&str>) -> String {
        match (option, flag(option), value) {
            (_, Some(flag), Some(value)) => format!("--{flag}={}", for_shell(value)),
            (_, Some(flag), None) => format!("--{flag}"),
            (Opt::Precision, _, Some(precision)) => format!("--{precision}"),
            (Opt::Dims, ..) => "--shapes".into(),
            _ => format!("`truexec build {}`", Flags.option(option, value)),
        }
    }

    fn tool(&self, tool: &Tool) -> String {
        Flags.tool(tool)
    }
}
