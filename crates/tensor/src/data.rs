//! Finds the arrays that a command line names, and binds them to a model's tensors by name.
//!
//! A file is told apart by its content. No array is bound by its position in a file, reinterpreted
//! or converted without a note.

use crate::mapping::{cannot_read, read_file};
use crate::numpy::{Npz, decode_npy, is_npy, is_zip};
use crate::{DType, Dims, Tensor};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use truexec_error::{ErrorKind, Opt, OrKind};

const EXTENSIONS: [&str; 5] = ["npy", "npz", "pb", "bin", "raw"];

/// A tensor of a model that data may be given for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wanted {
    /// Its name in the model.
    pub name: String,
    /// The type that arrays are converted to, and that raw bytes are read as.
    pub dtype: DType,
    /// Its sizes, `None` where free or if the rank is unknown. Only raw bytes take their shape from it.
    pub shape: Option<Vec<Option<usize>>>,
}

impl Wanted {
    /// Describes one tensor.
    pub fn new(name: impl Into<String>, dtype: DType, shape: Option<Vec<Option<usize>>>) -> Self {
        Self { name: name.into(), dtype, shape }
    }
}

/// The arrays that were found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Data {
    /// In the order of the wanted tensors. Those that the data does not give are absent.
    pub tensors: Vec<(String, Tensor)>,
    /// What the user should be told: conversions, and arrays that went unused.
    pub notes: Vec<String>,
}

/// Reads an `.npz`, a folder of `NAME.npy` files, a lone file for a lone tensor, or `name:FILE,...`.
///
/// ```
/// use truexec_tensor::{DType, DataReader, Tensor, Wanted, write_npy};
///
/// let file = tempfile::NamedTempFile::new()?.into_temp_path();
/// write_npy(&file, &Tensor::new([2], vec![3i32, 4])?)?;
/// let reader = DataReader::new([Wanted::new("ids:0", DType::I64, None)]);
/// let data = reader.read(&format!("ids:0:{}", file.display()))?;
/// assert_eq!(data.tensors[0].1, Tensor::new([2], vec![3i64, 4])?);
/// assert_eq!(data.notes, ["`ids:0` was converted from int32 to int64"]);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct DataReader {
    wanted: Vec<Wanted>,
    positions: HashMap<String, usize>,
    constants: Vec<String>,
    decode_proto: Option<fn(Bytes) -> Result<Tensor>>,
    convert: bool,
}

impl DataReader {
    /// A reader of data for these tensors.
    pub fn new(wanted: impl IntoIterator<Item = Wanted>) -> Self {
        let wanted: Vec<_> = wanted.into_iter().collect();
        let positions =
            wanted.iter().enumerate().map(|(position, one)| (one.name.clone(), position)).collect();
        Self { wanted, positions, constants: Vec::new(), decode_proto: None, convert: true }
    }

    /// Also reads ONNX `TensorProto` files, whose format this crate does not know.
    pub fn with_proto_decoder(self, decode: fn(Bytes) -> Result<Tensor>) -> Self {
        Self { decode_proto: Some(decode), ..self }
    }

    /// Leaves arrays in the type they were saved in, as expected outputs should be.
    pub fn keeping_types(self) -> Self {
        Self { convert: false, ..self }
    }

    /// Refuses data that has a value for one of the model's constants, which would have no effect.
    #[doc(hidden)]
    pub fn refusing_constants(self, names: impl IntoIterator<Item = String>) -> Self {
        Self { constants: names.into_iter().collect(), ..self }
    }

    /// Reads the data that `source` names. It may leave out some of the wanted tensors, but not all.
    pub fn read(&self, source: &str) -> Result<Data> {
        self.read_and_convert(source).or_kind(ErrorKind::BadInput)
    }

    fn read_and_convert(&self, source: &str) -> Result<Data> {
        let path = Path::new(source);
        let mut data = if path.is_dir() {
            self.read_folder(path)?
        } else if path.exists() {
            self.read_lone_file(path, read_file(path)?).with_context(|| cannot_read(path))?
        } else {
            self.read_files(self.parse_bindings(source)?)?
        };
        data.tensors.sort_by_key(|(name, _)| self.positions.get(name));
        for (name, tensor) in &mut data.tensors {
            let wanted = self.find(name).map(|wanted| wanted.dtype);
            if let Some(dtype) = wanted.filter(|&dtype| self.convert && dtype != tensor.dtype()) {
                data.notes.push(format!("`{name}` was converted from {} to {dtype}", tensor.dtype()));
                *tensor = tensor.convert(dtype).with_context(|| format!("`{name}` in {source}"))?;
            }
        }
        Ok(data)
    }

    /// Splits a data set into parts for [`DataReader::read`], so that it need never be in memory whole.
    ///
    /// A folder that has no file named after a tensor holds a file or a folder for each part, and they
    /// come in the order of their names. Anything else is one part.
    pub fn parts(&self, source: &str) -> Result<Vec<String>> {
        let folder = Path::new(source);
        if !folder.is_dir() || !self.files_in(folder).is_empty() {
            return Ok(vec![source.to_owned()]);
        }
        let mut parts = Vec::new();
        for entry in fs::read_dir(folder).with_context(|| cannot_read(folder))? {
            let path = entry?.path();
            let hidden = path.file_name().is_some_and(|name| name.to_string_lossy().starts_with('.'));
            let holds_data = match path.is_dir() {
                true => !self.files_in(&path).is_empty(),
                false => EXTENSIONS.iter().any(|extension| has_extension(&path, extension)),
            };
            if holds_data && !hidden {
                parts.push(path.to_string_lossy().into_owned());
            }
        }
        ensure!(
            !parts.is_empty(),
            "the folder {source} holds no samples; save preprocessed samples of {} there as .npy or .npz files",
            self.names()
        );
        parts.sort();
        Ok(parts)
    }

    /// The files in `folder` that reading it, or its parts, would read.
    #[doc(hidden)]
    pub fn files_under(&self, folder: &Path) -> Vec<PathBuf> {
        let files_of = |part: PathBuf| match part.is_dir() {
            true => self.files_in(&part).into_iter().map(|(_, file)| file).collect(),
            false => vec![part],
        };
        let parts = self.parts(&folder.to_string_lossy()).unwrap_or_default();
        parts.into_iter().map(PathBuf::from).flat_map(files_of).collect()
    }

    fn find(&self, name: &str) -> Option<&Wanted> {
        self.positions.get(name).map(|&position| &self.wanted[position])
    }

    fn names(&self) -> String {
        quoted(self.wanted.iter().map(|wanted| &wanted.name))
    }

    fn binding_example(&self) -> String {
        let bindings: Vec<_> = self.wanted.iter().map(|wanted| format!("{}:FILE", wanted.name)).collect();
        bindings.join(",")
    }

    /// Names and paths may both hold colons and commas, so the model's own names decide where to split.
    fn parse_bindings(&self, source: &str) -> Result<Vec<(&Wanted, PathBuf)>> {
        let mut bindings: Vec<(&Wanted, PathBuf)> = Vec::new();
        let mut rest = source;
        while !rest.is_empty() {
            let Some((wanted, after)) = self.leading_name(rest) else {
                ensure!(rest.contains(':'), ErrorKind::Io.error(format!("{rest} does not exist")));
                bail!("`{rest}` is no file, and starts with none of the model's names: {}", self.names());
            };
            let ends_path = |&comma: &usize| {
                let (path, next) = (&after[..comma], &after[comma + 1..]);
                next.is_empty() || self.leading_name(next).is_some() || Path::new(path).is_file()
            };
            let end = after.match_indices(',').map(|(comma, _)| comma).find(ends_path).unwrap_or(after.len());
            ensure!(bindings.iter().all(|(other, _)| *other != wanted), "`{}` is given twice", wanted.name);
            bindings.push((wanted, after[..end].into()));
            rest = after.get(end + 1..).unwrap_or_default();
        }
        ensure!(!bindings.is_empty(), "no data was named; give an .npz file or {}", self.binding_example());
        Ok(bindings)
    }

    /// The longest of the model's names that starts `text`, quoted or not, and what follows its colon.
    fn leading_name<'text>(&self, text: &'text str) -> Option<(&Wanted, &'text str)> {
        let after = |name: &str| {
            ["", "'", "\""].iter().find_map(|quote| text.strip_prefix(&format!("{quote}{name}{quote}:")))
        };
        let matches = self.wanted.iter().filter_map(|wanted| Some((wanted, after(&wanted.name)?)));
        matches.max_by_key(|(wanted, _)| wanted.name.len())
    }

    /// The files of `folder` that are named after a tensor, as it is or with `_` for awkward characters.
    fn files_in(&self, folder: &Path) -> Vec<(&Wanted, PathBuf)> {
        let file_of = |name: &str| {
            let plain = name.replace(['/', '\\', ':'], "_");
            let distinct = plain == name || self.find(&plain).is_none();
            let stems = [Some(name.trim_start_matches('/')), distinct.then_some(&plain)];
            let files =
                stems.into_iter().flatten().flat_map(|stem| EXTENSIONS.map(|end| format!("{stem}.{end}")));
            files.map(|file| folder.join(file)).find(|path| path.is_file())
        };
        self.wanted.iter().filter_map(|wanted| Some((wanted, file_of(&wanted.name)?))).collect()
    }

    /// Fails if one of the names of [`DataReader::refusing_constants`] is given.
    #[doc(hidden)]
    pub fn check_constants(&self, is_given: impl Fn(&String) -> bool) -> Result<()> {
        let Some(name) = self.constants.iter().find(|name| is_given(name)) else { return Ok(()) };
        bail!(
            "`{name}` is a constant, since the model stores a value for it; leave it out of the data, or remove \
             its initializer from the model"
        )
    }

    fn read_folder(&self, folder: &Path) -> Result<Data> {
        self.check_constants(|name| folder.join(format!("{}.npy", name.trim_start_matches('/'))).is_file())?;
        let files = self.files_in(folder);
        ensure!(
            !files.is_empty(),
            "the folder {} has no NAME.npy file for any of {}",
            folder.display(),
            self.names()
        );
        self.read_files(files)
    }

    fn read_files(&self, files: Vec<(&Wanted, PathBuf)>) -> Result<Data> {
        let mut data = Data::default();
        for (wanted, path) in files {
            let alone = Self { decode_proto: self.decode_proto, ..Self::new([wanted.clone()]) };
            let found = alone.read_lone_file(&path, read_file(&path)?);
            let Data { tensors, notes } = found.with_context(|| cannot_read(&path))?;
            data.tensors.extend(tensors);
            data.notes.extend(notes);
        }
        Ok(data)
    }

    fn read_lone_file(&self, path: &Path, bytes: Bytes) -> Result<Data> {
        if is_zip(&bytes) || has_extension(path, "npz") && !is_npy(&bytes) {
            return self.read_archive(Npz::open(bytes)?);
        }
        let [wanted] = &self.wanted[..] else {
            bail!(
                "it holds one array, and the model takes {}; give an .npz file or {}",
                self.wanted.len(),
                self.binding_example()
            );
        };
        let mut notes = Vec::new();
        let tensor = if is_npy(&bytes) || has_extension(path, "npy") {
            decode_npy(bytes)?
        } else if has_extension(path, "pb") {
            self.decode_proto.context("ONNX tensor files are not supported here; use .npy")?(bytes)?
        } else {
            // Numbers are all but never a well-formed message whose sizes agree with its data.
            let proto = self.decode_proto.and_then(|decode| decode(bytes.clone()).ok());
            proto.map_or_else(|| decode_raw(wanted, bytes, &mut notes), Ok)?
        };
        Ok(Data { tensors: vec![(wanted.name.clone(), tensor)], notes })
    }

    fn read_archive(&self, mut archive: Npz) -> Result<Data> {
        let names = archive.names().to_vec();
        ensure!(!names.is_empty(), "it holds no arrays; the model takes {}", self.names());
        let given: HashSet<_> = names.iter().collect();
        self.check_constants(|name| given.contains(name))?;
        let mut data = Data::default();
        if let ([name], [wanted]) = (&names[..], &self.wanted[..]) {
            if *name != wanted.name {
                data.notes.push(format!("the only array, `{name}`, was taken for `{}`", wanted.name));
            }
            data.tensors.push((wanted.name.clone(), archive.array(0)?));
            return Ok(data);
        }
        let unknown: Vec<_> = names.iter().filter(|name| self.find(name).is_none()).collect();
        if !unknown.is_empty() {
            // With a tensor still missing, an unknown name is most likely that tensor's, mistyped.
            ensure!(
                self.wanted.iter().all(|wanted| given.contains(&wanted.name)),
                "the model has nothing named {}; name the arrays {}",
                quoted(unknown),
                self.names()
            );
            data.notes.push(format!("the model has no use for {}", quoted(unknown)));
        }
        for (index, name) in names.into_iter().enumerate().filter(|(_, name)| self.find(name).is_some()) {
            data.tensors.push((name, archive.array(index)?));
        }
        Ok(data)
    }
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

fn quoted<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

/// Headerless bytes take the wanted type and shape, and their length settles one free size.
fn decode_raw(wanted: &Wanted, bytes: Bytes, notes: &mut Vec<String>) -> Result<Tensor> {
    let Wanted { name, dtype, shape } = wanted;
    let free = shape.iter().flatten().filter(|size| size.is_none()).count();
    let Some(shape) = shape.as_ref().filter(|_| free <= 1) else {
        let open = ErrorKind::BadInput.error(format!("raw bytes do not say which shape `{name}` has"));
        bail!(open.remedy("give {}, or save it with numpy.save", [Opt::Shapes]));
    };
    let unit = shape.iter().flatten().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
    let count = if free == 1 { (bytes.len() / unit.max(1)).max(1) } else { 1 };
    let shape: Vec<_> = shape.iter().map(|size| size.unwrap_or(count)).collect();
    let (needed, found) = (unit * count, bytes.len());
    let hint = match (needed.max(found), needed.min(found)) {
        (larger, smaller) if smaller > 0 && larger % smaller == 0 => {
            format!(
                "that is off by a factor of {}, so check the element type and the batch",
                larger / smaller
            )
        }
        _ => "save it with numpy.save, which records the type and shape".into(),
    };
    ensure!(
        needed == found,
        "as raw bytes, `{name}` ({dtype} {}) takes {needed}, but the file has {found}; {hint}",
        Dims(&shape)
    );
    if count > 1 {
        notes.push(format!(
            "by their length, the raw bytes of `{name}` were taken to be {dtype} {}",
            Dims(&shape)
        ));
    }
    Tensor::from_bytes(*dtype, shape, bytes)
}
