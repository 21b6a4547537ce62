//! Builds an engine from options in text, as a server's configuration has them:
//!
//!     cargo run -p truexec-build --example from_options -- m.onnx m.engine auto precision=int8 calib=x.npz

use anyhow::{Context, Result, bail};
use std::path::Path;
use truexec_build::{Options, Sources, build_file};
use truexec_engine::Device;

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let [model, target, device, settings @ ..] = &words[..] else {
        bail!("give MODEL ENGINE DEVICE [NAME=VALUE]...")
    };
    let mut options = Options::default();
    for setting in settings {
        let (name, value) = setting.split_once('=').context("write an option like precision=fp16")?;
        options.set(name, value)?;
    }
    Sources::of_build(Path::new(model), &options).check(Path::new(target))?;
    let built = build_file(model, &Device::open(device.parse()?)?, &options)?;
    built.notes.iter().for_each(|note| eprintln!("note: {note}"));
    built.engine.save(target)
}
