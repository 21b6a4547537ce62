//! How the command spells what a library's remedy names.

use truexec_error::{Opt, Spelling, Tool};

pub struct Flags;

impl Spelling for Flags {
    fn option(&self, option: Opt, value: Option<&str>) -> String {
        let flag = match option {
            Opt::Dims => "--dim".into(),
            Opt::Pins => "--pin".into(),
            _ => format!("--{}", option.name().replace('_', "-")),
        };
        match (value, option) {
            (Some(value), _) => format!("{flag} {}", for_shell(value)),
            (None, Opt::Calib) => format!("{flag} DATA"),
            (None, _) => flag,
        }
    }

    fn tool(&self, tool: &Tool) -> String {
        match tool {
            Tool::Rebatch { batch } => format!("`truexec rebatch MODEL -o OUT --batch {batch}`"),
            Tool::Extract { to } => format!("truexec extract MODEL -o part.onnx --to '{}'", to.join(",")),
            Tool::Quantize { precision } => {
                format!("`truexec quantize MODEL -o OUT --precision {precision} --calib DATA`")
            }
            other => truexec_error::Neutral.tool(other),
        }
    }
}

/// `value`, quoted unless a shell takes it as it is.
pub fn for_shell(value: &str) -> String {
    let is_plain = value.chars().all(|letter| letter.is_alphanumeric() || "_.,:=/-".contains(letter));
    if is_plain { value.into() } else { format!("'{value}'") }
}
