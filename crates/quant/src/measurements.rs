//! The one pass over the samples. It keeps each channel's statistics, and an excerpt of each layer's input.

use crate::excerpt::{Excerpt, Planes, Window};
use crate::network::Network;
use crate::placement::{Group, Member, place};
use crate::statistics::{Channel, observe};
use crate::{Feed, Runner};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;
use std::collections::BTreeMap;
use truexec_onnx::ValueInfo;
use truexec_tensor::{DType, Tensor};

/// A tensor's name, and whether its channels are those of an image.
type Key = (String, bool);

pub struct Measurements {
    channels: BTreeMap<Key, Vec<Channel>>,
    excerpts: BTreeMap<(Key, Window), Excerpt>,
}

fn key(name: &str, group: &Group) -> Key {
    (name.into(), group.is_image)
}

impl Measurements {
    pub fn take(
        network: &Network,
        feeds: impl Iterator<Item = Result<Feed>>,
        runner: &dyn Runner,
    ) -> Result<Self> {
        let groups = place(network, &network.gemms.iter().collect_vec());
        let (mut observed, mut excerpts) = (Vec::new(), BTreeMap::new());
        for group in &groups {
            for member in &group.members {
                if member.origins[0].0 == member.name {
                    observed.push((key(member.name, group), Vec::new()));
                }
                let of_products = member.gemms.iter().map(|gemm| Window::of(network, gemm));
                for window in of_products.chain([Window::default()]) {
                    let excerpt = Excerpt::new(&window, member.channels.len());
                    excerpts.insert((key(member.name, group), window), (member, excerpt));
                }
            }
        }
        observed.sort_by_key(|((name, _), _)| network.maker(name));
        let mut probe = network.model.clone();
        let outputs = network.model.graph.outputs.iter().map(|output| &output.name);
        let watched = observed.iter().map(|((name, _), _)| name.clone()).collect_vec();
        let names = outputs.chain(&watched).unique().collect_vec();
        probe.graph.outputs = names.iter().copied().map(ValueInfo::untyped).collect();

        let mut session = runner.load(probe)?;
        for (number, feed) in feeds.enumerate() {
            let results: BTreeMap<_, _> = names.iter().copied().zip(session(&feed?)?).collect();
            ensure!(results.len() == names.len(), "the runner did not return all of the model's outputs");
            let widen = |name| anyhow::Ok((String::as_str(name), as_f32(&results[name])?));
            let tensors: BTreeMap<_, _> = watched.iter().map(widen).try_collect()?;
            let count = |((name, is_image), channels): &mut (Key, _)| {
                observe(channels, &tensors[name.as_str()], *is_image)
                    .with_context(|| format!("cannot calibrate `{name}` in inference {number}"))
            };
            // The first tensor to go wrong is the one to name.
            observed.par_iter_mut().map(count).collect::<Vec<_>>().into_iter().collect::<Result<()>>()?;
            excerpts.par_iter_mut().try_for_each(|(((_, is_image), window), (member, excerpt))| {
                draw(excerpt, window, member, *is_image, &tensors)
            })?;
        }
        let excerpts = excerpts.into_iter().map(|(key, (_, excerpt))| (key, excerpt)).collect();
        Ok(Self { channels: observed.into_iter().collect(), excerpts })
    }

    /// The channels of a group's sources.
    pub fn channels(&self, group: &Group) -> Vec<&Channel> {
        group.sources().flat_map(|source| &self.channels[&key(source.name, group)]).collect()
    }

    /// The mean of each of a member's channels.
    pub fn means(&self, group: &Group, member: &Member) -> Vec<f32> {
        let mean = |&(name, channel): &(&str, usize)| self.channels[&key(name, group)][channel].mean() as f32;
        member.origins.iter().map(mean).collect()
    }

    pub fn excerpt(&self, group: &Group, member: &Member, window: Window) -> &Excerpt {
        &self.excerpts[&(key(member.name, group), window)]
    }
}

fn as_f32(tensor: &Tensor) -> Result<Tensor> {
    if tensor.dtype() == DType::F32 { Ok(tensor.clone()) } else { truexec_cpu::cast(tensor, DType::F32) }
}

/// Shows `excerpt` a member, whose channels are read from the tensors that they come from.
fn draw(
    excerpt: &mut Excerpt,
    window: &Window,
    member: &Member,
    is_image: bool,
    tensors: &BTreeMap<&str, Tensor>,
) -> Result<()> {
    let first = &tensors[member.origins[0].0];
    if first.is_empty() {
        return Ok(());
    }
    let axis = if is_image { 1 } else { first.shape().len() - 1 };
    let (count, sizes) = (first.shape()[..axis].iter().product(), &first.shape()[axis + 1..]);
    let plane: usize = sizes.iter().product();
    let parts = member.origins.chunk_by(|a, b| a.0 == b.0).collect_vec();
    let values: Vec<_> = parts.iter().map(|part| tensors[part[0].0].values::<f32>()).try_collect()?;
    let channels = parts.iter().zip(&values).flat_map(|(part, values)| {
        part.iter()
            .map(|(_, channel)| Planes { values: &values[channel * plane..], stride: values.len() / count })
    });
    excerpt.observe(window, &channels.collect_vec(), count, sizes);
    Ok(())
}
