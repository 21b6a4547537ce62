//! What the commands share that turn one ONNX file into another.

use crate::console::note;
use crate::open::FunctionArgs;
use crate::results::check_output;
use anyhow::{Result, ensure};
use clap::Args;
use std::path::PathBuf;
use truexec_build::Sources;
use truexec_engine::{EngineFile, Model};

#[derive(Args)]
pub struct RewriteArgs {
    /// The ONNX file
    #[arg(value_name = "ONNX")]
    pub model: PathBuf,
    /// Where the new model is written
    #[arg(short, long, value_name = "OUT")]
    pub output: PathBuf,
    #[command(flatten)]
    pub functions: FunctionArgs,
}

impl RewriteArgs {
    /// Loads the model, once it is clear that the result can be written.
    pub fn load(&self) -> Result<Model> {
        ensure!(
            !EngineFile::is_engine(&self.model),
            "{} is an engine; give its ONNX file",
            self.model.display()
        );
        check_output(&self.output, &Sources::new([&self.model]).and(&self.functions.files))?;
        let model = self.functions.load(&self.model)?;
        model.notes.iter().for_each(note);
        Ok(model)
    }
}
