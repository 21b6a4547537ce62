//! The arguments of `truexec.build` and `truexec.quantize`, as the options of a build.

use crate::dlpack::Borrowed;
use anyhow::{Result, ensure};
use pyo3::prelude::*;
use pyo3::types::PyIterator;
use std::collections::BTreeMap;
use std::sync::Arc;
use truexec_build::{Calib, Feeds, Options};
use truexec_engine::{Shapes, Tensor};
use truexec_error::{ErrorKind, Opt};

/// Shapes as the command line spells them, or by name.
#[derive(FromPyObject)]
pub enum GivenShapes {
    Text(String),
    ByName(BTreeMap<String, Vec<usize>>),
}

impl GivenShapes {
    pub fn read(self) -> Result<Shapes> {
        match self {
            Self::Text(text) => text.parse(),
            Self::ByName(shapes) => Ok(Shapes(shapes)),
        }
    }
}

pub fn on_host(tensors: &[Borrowed]) -> Result<Vec<(String, Tensor)>> {
    tensors.iter().map(Borrowed::on_host).collect()
}

#[derive(FromPyObject)]
pub enum Data {
    /// As `--calib` takes it.
    Files(String),
    /// All samples of each input.
    Arrays(Vec<Borrowed>),
    /// A function that starts an iterator over the inputs of one inference at a time.
    Feeds(Py<PyAny>),
}

impl Data {
    fn into_calib(self) -> Result<Calib> {
        Ok(match self {
            Self::Files(files) => Calib::Files(files),
            Self::Arrays(arrays) => Calib::Arrays(on_host(&arrays)?),
            Self::Feeds(start) => Calib::Feeds(Arc::new(move || feeds(&start))),
        })
    }
}

fn feeds(start: &Py<PyAny>) -> Feeds {
    let next = |feeds: &Py<PyIterator>| {
        let borrowed = Python::attach(|py| {
            Some(feeds.bind(py).clone().next()?.and_then(|feed| feed.extract::<Vec<Borrowed>>()))
        })?;
        Some(borrowed.map_err(anyhow::Error::from).and_then(|borrowed| on_host(&borrowed)))
    };
    match Python::attach(|py| PyResult::Ok(start.bind(py).call0()?.try_iter()?.unbind())) {
        Ok(feeds) => Box::new(std::iter::from_fn(move || next(&feeds))),
        Err(raised) => Box::new(std::iter::once(Err(raised.into()))),
    }
}

/// The options that the command takes as text too, each by its name there; and the calibration data.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    text: Vec<(String, String)>,
    calibration: Option<Data>,
}

impl Settings {
    pub fn options(self) -> Result<Options> {
        let mut options = Options::default();
        self.text.iter().try_for_each(|(name, value)| options.set(name, value))?;
        if let Some(data) = self.calibration {
            let both = ErrorKind::BadOption.error("the scales have two sources");
            ensure!(
                options.calib.is_none(),
                both.remedy("give {} or {}", [Opt::Calib, Opt::SyntheticScales])
            );
            options.calib = Some(data.into_calib()?);
        }
        Ok(options)
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct BuildRequest {
    settings: Settings,
    shapes: GivenShapes,
    dims: BTreeMap<String, usize>,
    inputs: Vec<Borrowed>,
    min_shapes: GivenShapes,
    max_shapes: GivenShapes,
    prepare: Vec<GivenShapes>,
}

impl BuildRequest {
    pub fn options(self) -> Result<Options> {
        let mut options = self.settings.options()?;
        let engine = &mut options.engine;
        (engine.shapes, engine.dims, engine.inputs) =
            (self.shapes.read()?, self.dims, on_host(&self.inputs)?);
        (engine.min_shapes, engine.max_shapes) = (self.min_shapes.read()?, self.max_shapes.read()?);
        engine.prepared_shapes = self.prepare.into_iter().map(GivenShapes::read).collect::<Result<_>>()?;
        Ok(options)
    }
}
