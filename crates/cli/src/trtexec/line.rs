//! A command line, checked against the table of flags. Every fault in it is reported at once.

use super::flags::{self, Effect, Flags, GROUPS, ONLY_IN_11};
use super::values::Grammar;
use anyhow::{Context, Result, bail, ensure};
use clap::Subcommand;
use itertools::Itertools;
use std::path::PathBuf;
use std::str::FromStr;

/// The flags in the order given, each with a valid value.
#[derive(Clone, Debug, Default)]
pub struct Line(Vec<(String, String)>);

impl Line {
    pub fn parse(arguments: &[String]) -> Result<Self> {
        let mut line = Self::default();
        let faults = arguments
            .iter()
            .filter_map(|argument| line.add(argument).err())
            .map(|fault| format!("{fault:#}"))
            .join("\n");
        ensure!(faults.is_empty(), faults);
        for (one, other) in [
            ("useCudaGraph", "noCudaGraph"),
            ("noDataTransfers", "includeDataTransfers"),
            ("loadEngine", "saveEngine"),
        ] {
            ensure!(
                !(line.has(one) && line.has(other)),
                "--{one} and --{other} contradict each other; leave one out"
            );
        }
        Ok(line)
    }

    fn add(&mut self, argument: &str) -> Result<()> {
        let (spelled, value) = argument.split_once('=').unwrap_or((argument, ""));
        let name = if spelled == "-h" { "help" } else { spelled.strip_prefix("--").unwrap_or_default() };
        let Some((_, &Flags(_, grammar, effect, reason))) = flags::find(name) else {
            bail!("Unknown option: {spelled} {value}{}", hint(spelled));
        };
        // Scripts often spell out the default, which is no DLA.
        if (name, value) == ("useDLACore", "-1") {
            return Ok(());
        }
        ensure!(effect != Effect::Refused, "--{name} is not supported: {reason}.");
        grammar.check(value).with_context(|| format!("Invalid {argument}"))?;

        let is_group = |known: &str| {
            GROUPS.iter().any(|(group, members)| *group == known && members.split(' ').contains(&name))
        };
        let earlier =
            self.0.iter().rev().take_while(|(known, _)| !is_group(known)).find(|(known, _)| known == name);
        let may_repeat = effect == Effect::Noted
            || grammar == Grammar::Switch
            || GROUPS.iter().any(|(group, _)| *group == name);
        if let Some((_, other)) = earlier.filter(|(_, other)| !may_repeat && other != value) {
            bail!("--{name} is given twice, as {other} and as {value}; leave one out");
        }
        self.0.push((name.into(), value.into()));
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        debug_assert!(flags::find(name).is_some(), "--{name} is not in the table");
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    /// A shell leaves the `~` of `--onnx=~/m.onnx` as it is.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        let text = self.text(name)?;
        let in_home = text.strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
        Some(in_home.unwrap_or(text.into()))
    }

    /// The flags that follow each `--group=N`, in the order of N; or the whole line if there is none.
    pub fn groups(&self, group: &str) -> Result<Vec<Self>> {
        let mut parts =
            self.0.chunk_by(|_, (name, _)| name != group).map(|part| Self(part.to_vec())).collect_vec();
        if !self.has(group) {
            return Ok(vec![self.clone()]);
        }
        let mut members =
            GROUPS.iter().filter(|(known, _)| *known == group).flat_map(|(_, members)| members.split(' '));
        if let Some(stray) = members.find(|member| !parts[0].has(group) && parts[0].has(member)) {
            bail!("--{stray} comes before the first --{group}; put it after the one that it belongs to");
        }
        parts.retain(|part| part.has(group));
        parts.sort_by_key(|part| part.number::<usize>(group));
        let is_counted =
            parts.iter().enumerate().all(|(position, part)| part.number(group) == Some(position));
        ensure!(is_counted, "the numbers of --{group} must count up from 0");
        Ok(parts)
    }

    /// The first flag that only trtexec 11 has.
    pub fn sign_of_11(&self) -> Option<&str> {
        ONLY_IN_11.split_whitespace().find(|name| self.has(name))
    }

    /// A sentence for each flag that changes nothing.
    pub fn without_effect(&self) -> Vec<String> {
        let note = |name: &String| {
            let (section, &Flags(_, _, effect, reason)) = flags::find(name)?;
            let is_too_late = self.has("loadEngine") && (section.is_for_build || name == "onnx");
            let reason = if effect == Effect::Noted {
                reason
            } else {
                is_too_late.then_some("the engine is already built")?
            };
            Some(format!("--{name} has no effect here: {reason}."))
        };
        self.0.iter().map(|(name, _)| name).unique().filter_map(note).collect()
    }
}

fn hint(spelled: &str) -> String {
    let typed = spelled.trim_start_matches(['-', '–', '—']).to_lowercase();
    let distance = |known: &&str| strsim::damerau_levenshtein(&typed, &known.to_lowercase());
    match flags::all().flat_map(|(_, flags)| flags.names()).min_by_key(distance) {
        _ if crate::Command::has_subcommand(spelled) => {
            format!(" (truexec's own options follow their command: truexec {spelled} ...)")
        }
        Some(nearest) if distance(&nearest) <= typed.len() / 4 => format!(" (is it --{nearest}?)"),
        _ if !spelled.starts_with('-') => " (a value follows its flag after `=`, with no space)".into(),
        _ => " (--help lists the flags)".into(),
    }
}
