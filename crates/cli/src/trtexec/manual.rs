//! The table of flags as the help text, and as the last part of docs/trtexec.md.

use super::flags::{Effect, Flags, SECTIONS};
use itertools::Itertools;

fn spelled(flags: &Flags) -> Vec<String> {
    let value = flags.1.placeholder().map_or(String::new(), |placeholder| format!("={placeholder}"));
    flags.names().map(|name| format!("--{name}{value}")).collect()
}

fn outcome(&Flags(_, _, effect, text): &Flags) -> String {
    match effect {
        Effect::Honoured => text.into(),
        Effect::Noted => format!("no effect: {text}"),
        Effect::Refused => format!("refused: {text}"),
    }
}

pub fn help() -> String {
    let mut text = "This is truexec, taking trtexec's flags. It is not TensorRT.\n\n\
                    Usage: trtexec --onnx=FILE [FLAG]...\n       trtexec --loadEngine=FILE [FLAG]...\n"
        .to_owned();
    for section in SECTIONS {
        text += &format!("\n=== {} ===\n", section.title);
        text.extend(
            section
                .flags
                .iter()
                .map(|flags| format!("  {}\n      {}\n", spelled(flags).iter().join(" "), outcome(flags))),
        );
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trtexec::flags::{self, GROUPS, ONLY_IN_11};

    fn tables() -> String {
        let mut text = String::new();
        for section in SECTIONS {
            text += &format!("\n### {}\n\n| flag | here |\n|---|---|\n", section.title);
            for flags in section.flags {
                let names =
                    spelled(flags).iter().map(|flag| format!("`{}`", flag.replace('|', "\\|"))).join(" ");
                text += &format!("| {names} | {} |\n", outcome(flags));
            }
        }
        text
    }

    /// `UPDATE_EXPECT=1 cargo test manual` rewrites the page from its marker on.
    #[test]
    fn the_page_shows_the_table() {
        const MARKER: &str = "<!-- Generated from crates/cli/src/trtexec/flags.rs. -->\n";
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/trtexec.md");
        let page = std::fs::read_to_string(path).unwrap();
        let (prose, _) = page.split_once(MARKER).unwrap();
        expect_test::expect_file![path].assert_eq(&format!("{prose}{MARKER}{}", tables()));
    }

    /// That each honoured flag has its effect is shown by `tests/commands/test_trtexec_flags.py`.
    #[test]
    fn every_flag_is_listed_once() {
        let names = || flags::all().flat_map(|(_, flags)| flags.names());
        assert_eq!(names().duplicates().collect_vec(), [""; 0]);
        let mentioned =
            GROUPS.iter().flat_map(|(_, members)| members.split(' ')).chain(ONLY_IN_11.split_whitespace());
        assert_eq!(mentioned.filter(|name| flags::find(name).is_none()).collect_vec(), [""; 0]);
    }
}
