//! The options that say how files become samples, and the way from `--inputs` or `--calib` to a data set.

use crate::console::{WrongUsage, note};
use anyhow::{Result, ensure};
use clap::Args;
use std::path::{Path, PathBuf};
use truexec_build::{Calib, Options, data_reader, sized_inputs};
use truexec_data::{Decoder, Tokenizer, holds_images, holds_text};
use truexec_engine::{BuildOptions, Engine, Shapes};
use truexec_onnx::Graph;
use truexec_quant::{Batch, DataSet, Extent, Samples};

const HEADING: &str = "Photographs and text";

/// A stream is put in order of shape this far ahead, so that few shapes are in use at a time.
const WINDOW: usize = 512;
const WINDOW_BYTES: usize = 8 << 20;

#[derive(Args, Clone, Debug, Default)]
pub struct DataArgs {
    /// Let --inputs and --calib be JPEG or PNG files, or a folder of them: imagenet, clip, yolo, or a preprocessor_config.json
    #[arg(long, value_name = "RECIPE", help_heading = HEADING)]
    pub preprocess: Option<String>,
    /// Let them be a text file with a sample on each line: a tokenizer.json
    #[arg(long, value_name = "FILE", conflicts_with = "preprocess", help_heading = HEADING)]
    pub tokenizer: Option<PathBuf>,
}

impl DataArgs {
    /// The files that these options read.
    pub fn files(&self) -> Vec<PathBuf> {
        self.preprocess
            .iter()
            .map(PathBuf::from)
            .chain(self.tokenizer.clone())
            .filter(|file| file.is_file())
            .collect()
    }

    /// Fails if one of these options is given, and none of the `sources` that it would apply to.
    pub fn check_used(&self, sources: &[Option<&str>]) -> Result<()> {
        ensure!(
            sources.iter().any(Option::is_some) || self.preprocess.is_none() && self.tokenizer.is_none(),
            WrongUsage("--preprocess and --tokenizer apply to --inputs and --calib; name the data".into())
        );
        Ok(())
    }

    /// The photographs or the lines of text that `source` names, unless it names arrays.
    fn decoded(&self, source: &str) -> Result<Option<DataSet>> {
        let decoder = match (&self.preprocess, &self.tokenizer) {
            (Some(recipe), _) => Decoder::Images(recipe.parse()?),
            (_, Some(file)) => Decoder::Text(Tokenizer::load(file)?),
            (None, None) => {
                let recipes = "imagenet, clip, yolo or the model's preprocessor_config.json";
                ensure!(
                    !holds_images(source),
                    "{source} holds images; say how they are prepared with --preprocess {recipes}"
                );
                ensure!(
                    !holds_text(source),
                    "{source} is text; give the model's tokenizer.json with --tokenizer"
                );
                return Ok(None);
            }
        };
        let data_set = decoder.data_set(source)?;
        if data_set.is_none() {
            note(format!("{source} holds no photographs or text, and is taken as it is"));
        }
        Ok(data_set)
    }

    /// Lets the calibration data of `options` be photographs or text, in the sizes that `options` give.
    pub fn decode_calib(&self, options: &mut Options) -> Result<()> {
        if let Some(Calib::Files(source)) = &options.calib
            && let Some(data_set) = self.decoded(source)?
        {
            let BuildOptions { shapes, dims, .. } = options.engine.clone();
            let sized = DataSet::new(move |graph| data_set.samples(&sized_inputs(graph, &shapes, &dims)));
            options.calib = Some(Calib::DataSet(sized));
        }
        Ok(())
    }

    /// The data set that `source` names, unless it names the arrays of one inference.
    pub fn data_set(&self, source: &str, graph: &Graph) -> Result<Option<DataSet>> {
        let has_parts = || {
            let parts = data_reader(&graph.inputs, &Shapes::default()).parts(source);
            Path::new(source).is_dir() && parts.is_ok_and(|parts| parts != [source])
        };
        Ok(self.decoded(source)?.or_else(|| has_parts().then(|| DataSet::of_files(source))))
    }
}

/// A data set, with the inputs that it is cut to fit.
pub struct Fitted {
    data_set: DataSet,
    graph: Graph,
}

impl Fitted {
    pub fn new(data_set: DataSet, graph: Graph) -> Self {
        Self { data_set, graph }
    }

    /// The arrays of `source`, if they hold more samples than the fixed batch of `graph`.
    pub fn of_stack(source: &str, graph: &Graph) -> Option<Self> {
        let is_fixed = graph
            .inputs
            .iter()
            .all(|input| input.shape.iter().flatten().next().is_some_and(|dim| dim.size().is_some()));
        let mut samples = is_fixed.then(|| Samples::from_files(graph, source))?.ok()?;
        let size = samples.next_batch().ok()??.size;
        (samples.read() > size).then(|| Self::new(DataSet::of_files(source), graph.clone()))
    }

    pub fn samples(&self) -> Result<Samples> {
        self.data_set.samples(&self.graph)
    }

    pub fn extent(&self) -> Result<Extent> {
        self.data_set.extent(&self.graph)
    }

    /// Visits every inference, in an order that keeps like shapes together, and then tells of what was noticed.
    pub fn for_each(&self, engine: &Engine, mut visit: impl FnMut(Batch) -> Result<()>) -> Result<()> {
        let (mut samples, mut done) = (self.samples()?, 0);
        loop {
            let (mut window, mut bytes) = (Vec::new(), 0);
            while window.len() < WINDOW
                && bytes < WINDOW_BYTES
                && let Some(batch) = samples.next_batch()?
            {
                bytes += batch.feed.iter().map(|(_, tensor)| tensor.bytes().len()).sum::<usize>();
                window.push(batch);
            }
            if window.is_empty() {
                samples.notes().iter().for_each(note);
                return Ok(());
            }
            window.sort_by_cached_key(|batch| {
                batch.feed.iter().map(|(_, tensor)| tensor.shape().to_vec()).collect::<Vec<_>>()
            });
            for batch in window {
                engine.device().announce(&format!("Running sample {}", done + 1));
                done += batch.samples.len();
                let name = batch.samples[0].to_string();
                visit(batch).map_err(|error| error.context(format!("at {name}")))?;
            }
        }
    }
}

/// The inputs of `engine`, with the sizes that its range leaves no choice in declared as fixed.
pub fn inputs_of(engine: &Engine, asked: &BuildOptions) -> Graph {
    let (mut graph, (min, max)) =
        (sized_inputs(engine.graph(), &asked.shapes, &asked.dims), engine.shape_range());
    for input in &mut graph.inputs {
        let ends =
            min.0.get(&input.name).into_iter().flatten().zip(max.0.get(&input.name).into_iter().flatten());
        for (axis, (dim, (&min, &max))) in input.shape.iter_mut().flatten().zip(ends).enumerate() {
            if dim.size().is_none() && (min == max || axis == 0 && min > 1) {
                *dim = min.into();
            }
        }
    }
    graph
}
