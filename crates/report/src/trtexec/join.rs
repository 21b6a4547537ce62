//! Puts each export with the run that it belongs to, whatever the order of the files.
//!
//! An export joins a run only on evidence, and the strongest counts first. One that fits no run, or
//! several, is a run of its own.

use std::path::Path;

use itertools::Itertools;

use super::command::file_name;
use super::exports::{Export, ExportKind};
use crate::report::Report;

/// Words in a file's name that say what it holds, and not which run it is from.
const ROLES: [&str; 16] = [
    "build",
    "engine",
    "export",
    "graph",
    "info",
    "json",
    "layer",
    "layerinfo",
    "layers",
    "log",
    "profile",
    "run",
    "time",
    "times",
    "timing",
    "txt",
];

/// A run, with the paths that its command gave to its exports.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LoggedRun {
    pub(crate) report: Report,
    pub(crate) exports: Vec<(ExportKind, String)>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Content {
    /// A report of `bench`, which is whole.
    Report(Box<Report>),
    Log(Box<LoggedRun>),
    Export(Export),
}

/// What one file says of one run.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Piece {
    pub(crate) source: String,
    /// Its place in a log of several runs, counted from 1.
    pub(crate) number: Option<usize>,
    /// Whether the user named the file, and so chose its place among the others.
    pub(crate) is_named: bool,
    pub(crate) content: Content,
}

impl Piece {
    fn export(&self) -> Option<&Export> {
        if let Content::Export(export) = &self.content { Some(export) } else { None }
    }

    fn log(&self) -> Option<&LoggedRun> {
        if let Content::Log(log) = &self.content { Some(log) } else { None }
    }

    fn kind(&self) -> Option<ExportKind> {
        self.export().map(Export::kind)
    }

    fn is_beside(&self, other: &Self) -> bool {
        Path::new(&self.source).parent() == Path::new(&other.source).parent()
    }

    /// The words of its file's name that tell one run from another.
    fn stem(&self) -> Vec<String> {
        let words = file_name(&self.source).split(|letter: char| !letter.is_alphanumeric());
        words.map(str::to_lowercase).filter(|word| !word.is_empty() && !ROLES.contains(&&**word)).collect()
    }

    /// The path that its log gives to the export of this kind.
    fn path_of(&self, kind: ExportKind) -> Option<&str> {
        self.log()?.exports.iter().find(|(named, _)| *named == kind).map(|(_, path)| path.as_str())
    }
}

/// The pieces of one run, by position.
struct Group {
    /// The log, or else the first export.
    anchor: usize,
    exports: Vec<usize>,
}

/// Why an export may belong to a run, the strongest reason first.
#[derive(Clone, Copy)]
enum Evidence {
    /// The log beside it names it.
    NamedBeside,
    /// Its median is the log's.
    SameTimes,
    /// Their files differ only in words such as `layers` and `times`.
    SameStem,
    /// A log in another folder names it.
    Named,
    /// Their folder has no other run, and no other export of its kind.
    Alone,
    /// The user named it right after the run's other files.
    Follows,
}

const EVIDENCE: [Evidence; 6] = {
    use Evidence::*;
    [NamedBeside, SameTimes, SameStem, Named, Alone, Follows]
};

struct Joiner<'a> {
    pieces: &'a [Piece],
    groups: Vec<Group>,
}

/// The runs that `pieces` amount to, in the order read.
pub(crate) fn join(pieces: &[Piece]) -> Vec<Report> {
    let whole = pieces.iter().positions(|piece| piece.export().is_none());
    let groups = whole.map(|anchor| Group { anchor, exports: Vec::new() }).collect();
    let mut joiner = Joiner { pieces, groups };
    for kind in ExportKind::ALL {
        let mut loose = pieces.iter().positions(|piece| piece.kind() == Some(kind)).collect_vec();
        for evidence in EVIDENCE {
            loose.retain(|&export| {
                let owner = joiner.owner(export, kind, evidence);
                owner.inspect(|&owner| joiner.groups[owner].exports.push(export)).is_none()
            });
        }
        joiner.groups.extend(loose.into_iter().map(|anchor| Group { anchor, exports: vec![anchor] }));
        joiner.groups.sort_by_key(|group| group.anchor);
    }
    joiner.groups.iter().map(|group| joiner.run(group)).collect()
}

impl Joiner<'_> {
    /// The position of the one group that this evidence puts the export in.
    fn owner(&self, position: usize, kind: ExportKind, evidence: Evidence) -> Option<usize> {
        let (pieces, piece) = (self.pieces, &self.pieces[position]);
        let neighbours = self.groups.iter().filter(|group| pieces[group.anchor].is_beside(piece)).count();
        let fits = |group: &Group| {
            let anchor = &pieces[group.anchor];
            let agrees = piece.export().zip(anchor.log()).and_then(|(own, log)| own.agrees_with(&log.report));
            let is_open = !matches!(anchor.content, Content::Report(_))
                && group.exports.iter().all(|&other| pieces[other].kind() != Some(kind));
            let is_named = anchor.path_of(kind).map(|path| file_name(path) == file_name(&piece.source));
            let is_near = anchor.is_beside(piece) || neighbours == 0;
            let has_evidence = || match evidence {
                Evidence::NamedBeside => is_named == Some(true) && anchor.is_beside(piece),
                Evidence::SameTimes => agrees == Some(true) && is_near,
                Evidence::SameStem => anchor.is_beside(piece) && anchor.stem() == piece.stem(),
                Evidence::Named => is_named == Some(true) && is_near,
                Evidence::Alone => {
                    let alike =
                        pieces.iter().filter(|other| other.kind() == Some(kind) && other.is_beside(piece));
                    anchor.is_beside(piece) && neighbours == 1 && alike.count() == 1 && is_named.is_none()
                }
                Evidence::Follows => {
                    let mut own = group.exports.iter().chain([&group.anchor]);
                    let is_next_to = |&earlier: &usize| {
                        earlier < position
                            && pieces[earlier + 1..position].iter().all(|between| self.is_loose(between))
                    };
                    piece.is_named && is_near && own.any(is_next_to)
                }
            };
            is_open && agrees != Some(false) && has_evidence()
        };
        let owners = self.groups.iter().positions(fits).collect_vec();
        match (evidence, &owners[..]) {
            (_, &[only]) => Some(only),
            // Each run of a log overwrote the file of the one before.
            (Evidence::NamedBeside | Evidence::Named, &[.., last]) => owners
                .iter()
                .map(|&owner| &pieces[self.groups[owner].anchor].source)
                .all_equal()
                .then_some(last),
            _ => None,
        }
    }

    /// Whether `piece` is an export that is part of no run yet.
    fn is_loose(&self, piece: &Piece) -> bool {
        let mut joined = self.groups.iter().flat_map(|group| &group.exports);
        piece.export().is_some() && !joined.any(|&other| std::ptr::eq(&self.pieces[other], piece))
    }

    fn run(&self, group: &Group) -> Report {
        let anchor = &self.pieces[group.anchor];
        let mut run = match &anchor.content {
            Content::Report(report) => (**report).clone(),
            Content::Log(log) => log.report.clone(),
            Content::Export(export) => export.empty_run(),
        };
        (run.source, run.source_run) = (Some(anchor.source.clone()), anchor.number);
        if !group.exports.is_empty() {
            let exports = group.exports.iter().filter_map(|&position| self.pieces[position].export());
            exports.for_each(|export| export.add_to(&mut run));
            run.analyze();
        }
        run
    }
}
