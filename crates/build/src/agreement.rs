//! How a model's outputs agree with a reference's over any number of samples. Of each sample only its
//! errors are kept.

use crate::deviation::{MIN_VALUES, classes, top};
use crate::{Deviation, Gates, Matches, detections};
use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, izip};
use serde::Serialize;
use truexec_error::ErrorKind;
use truexec_quant::{Batch, Feed, SampleId, slice_of};
use truexec_stats::Series;
use truexec_tensor::Tensor;

const WORST_NAMED: usize = 5;
/// A classifier that agrees on less than this is not the same classifier, however small its error.
const POOR_TOP1: f64 = 0.95;

/// The relative errors of one output over a data set.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are the documentation")]
pub struct Spread {
    pub median: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

/// One of the samples with the largest errors.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct WorstSample {
    /// Its file, with its line or its place there.
    pub name: String,
    /// Its worst output.
    pub output: String,
    /// That output's relative error. Lost channels or NaN make it infinite.
    pub error: f64,
}

/// The share of the samples whose top-1 is their label.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// The model's.
    pub model: f64,
    /// The reference's.
    pub reference: f64,
    /// The reference's less the model's.
    pub drop: f64,
}

/// What the samples so far show of one output.
#[derive(Default)]
struct Tally {
    /// That of the worst sample.
    worst: Deviation,
    worst_name: Option<String>,
    worst_error: f64,
    errors: Vec<f64>,
    /// Its values are integers, so that a sample's error is a share, and the mean is what counts.
    is_discrete: bool,
    /// Whether it has one answer for each sample, as a classifier's has.
    is_one_row: bool,
    reference_squares: f64,
    top1: Mean,
    matches: Option<Matches>,
}

#[derive(Clone, Copy, Default)]
struct Mean {
    total: f64,
    weight: f64,
}

impl Mean {
    fn add(&mut self, value: f64, weight: usize) {
        (self.total, self.weight) = (self.total + value * weight as f64, self.weight + weight as f64);
    }

    fn get(self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.total / self.weight)
    }
}

impl Tally {
    /// Returns the sample's error, which is infinite if it is broken.
    fn add(
        &mut self,
        mut deviation: Deviation,
        output: &Tensor,
        reference: &Tensor,
        sample: Option<&SampleId>,
    ) -> f64 {
        self.is_discrete = !output.dtype().is_float() && deviation.detections.is_none();
        // A few values may all be near zero by chance, so they are measured against what is usual for them.
        if !self.is_discrete && reference.len() < MIN_VALUES && deviation.shape == deviation.reference_shape {
            let squares = reference
                .scalars()
                .map(|value| value.to_f64().powi(2))
                .filter(|square| square.is_finite())
                .sum::<f64>();
            self.reference_squares += squares;
            let usual = self.reference_squares / (self.errors.len() + 1) as f64;
            if 0.0 < squares && squares < usual {
                deviation.relative_error *= (squares / usual).sqrt();
            }
        }
        let rows = classes(&deviation.shape).map_or(0, |classes| reference.len() / classes);
        self.is_one_row = deviation.shape.len() <= 2 || deviation.shape.first() == Some(&rows);
        match deviation.top1_agreement {
            Some(share) => self.top1.add(share, rows),
            None if self.is_discrete => self.top1.add(1.0 - deviation.relative_error, reference.len()),
            None => {}
        }
        if let Some(matches) = &deviation.detections {
            self.matches.get_or_insert_default().add(matches);
        }
        let is_broken = deviation.is_broken()
            || deviation.shape != deviation.reference_shape && deviation.detections.is_none();
        let error = if is_broken { f64::INFINITY } else { deviation.relative_error };
        self.errors.push(deviation.relative_error);
        let unmatched = deviation.detections.as_ref().map_or(0.0, Matches::unmatched_share);
        if self.errors.len() == 1 || error > self.worst_error {
            (self.worst, self.worst_name, self.worst_error) =
                (deviation, sample.map(SampleId::to_string), error);
        }
        error.max(unmatched)
    }

    fn mean_error(&self) -> f64 {
        self.errors.iter().sum::<f64>() / self.errors.len() as f64
    }

    /// The worst sample's figures, but for those that are shares of all samples.
    fn deviation(&self) -> Deviation {
        let mut deviation = self.worst.clone();
        if self.is_discrete {
            deviation.relative_error = self.mean_error();
        } else {
            deviation.top1_agreement = self.top1.get().filter(|_| self.matches.is_none());
        }
        if deviation.detections.is_some() || deviation.shape == deviation.reference_shape {
            deviation.detections = self.matches.clone();
        }
        deviation.spread = Series::new(&self.errors).filter(|_| self.errors.len() > 1).map(|errors| Spread {
            median: errors.median(),
            p90: errors.quantile(0.9),
            p99: errors.quantile(0.99),
            max: errors.max(),
        });
        deviation
    }

    /// The share of its answers that are the reference's, if it has answers.
    fn agreement(&self) -> Option<f64> {
        self.matches.as_ref().map(|matches| 1.0 - matches.unmatched_share()).or(self.top1.get())
    }
}

/// The comparison of a model with a reference, sample by sample.
#[derive(Default)]
pub struct Agreement {
    gates: Gates,
    tallies: Vec<Tally>,
    samples: usize,
    worst: Vec<WorstSample>,
    labelled: usize,
    /// The labelled samples that the model has right, and those that the reference has.
    right: [usize; 2],
}

impl Agreement {
    /// Starts with no samples.
    pub fn new(gates: &Gates) -> Self {
        Self { gates: gates.clone(), ..Self::default() }
    }

    /// Adds an inference, and returns its worst error. `references` are those of the whole batch, or of each sample.
    #[doc(hidden)]
    pub fn add(&mut self, batch: &Batch, outputs: &Feed, references: &[Feed]) -> Result<f64> {
        let of_sample = |all: &Feed, position: usize| -> Option<Feed> {
            all.iter()
                .map(|(name, tensor)| Some((name.clone(), slice_of(tensor, position, batch.size)?)))
                .collect()
        };
        let apart = |(position, _)| match references {
            [whole] if batch.samples.len() > 1 || of_sample(whole, 0).is_some() => {
                of_sample(outputs, position).zip(of_sample(whole, position))
            }
            each => of_sample(outputs, position).zip(each.get(position).cloned()),
        };
        let samples: Option<Vec<_>> = batch.samples.iter().enumerate().map(apart).collect();
        match (samples.filter(|_| batch.size > 1), references) {
            (Some(samples), _) => izip!(&batch.samples, samples).try_fold(0.0, |worst: f64, (sample, (own, reference))| {
                Ok(worst.max(self.add_sample(Some(sample), &own, &reference)?))
            }),
            (None, [whole]) => {
                let error = self.add_sample(batch.samples.first(), outputs, whole)?;
                self.samples += batch.samples.len().saturating_sub(1);
                Ok(error)
            }
            (None, _) => bail!(ErrorKind::BadInput.error(
                "an output's first axis does not count the samples of a batch, so they cannot be compared one by one; use a batch of 1"
            )),
        }
    }

    fn add_sample(&mut self, sample: Option<&SampleId>, outputs: &Feed, references: &Feed) -> Result<f64> {
        let paired = outputs.iter().filter_map(|(name, output)| {
            references
                .iter()
                .find(|(known, _)| known == name)
                .map(|(_, reference)| (name.as_str(), output, reference))
        });
        let (names, outputs, references): (Vec<_>, Vec<_>, Vec<_>) = paired.multiunzip();
        ensure!(!names.is_empty(), "the reference has none of the model's outputs");
        let (mut error, mut worst_output) = (0.0, names[0]);
        for (&name, output, reference, of_set) in
            izip!(&names, &outputs, &references, detections::deviations(&names, &outputs, &references)?)
        {
            let deviation = of_set.map_or_else(|| Deviation::of(name, output, reference), Ok)?;
            let known = self.tallies.iter().position(|tally| tally.worst.name == name);
            let position = known.unwrap_or(self.tallies.len());
            self.tallies.extend(known.is_none().then(Tally::default));
            let own = self.tallies[position].add(deviation, output, reference, sample);
            if own > error {
                (error, worst_output) = (own, name);
            }
        }
        if let Some(sample) = sample.filter(|_| error > 0.0) {
            let place = self.worst.partition_point(|known| known.error >= error);
            self.worst
                .insert(place, WorstSample { name: sample.to_string(), output: worst_output.into(), error });
            self.worst.truncate(WORST_NAMED);
        }
        self.samples += 1;
        self.score(sample, &outputs, &references)
            .context(ErrorKind::BadInput.error("cannot use the labels"))?;
        Ok(error)
    }

    /// Counts the right answers of the first output that has one for each label.
    fn score(
        &mut self,
        sample: Option<&SampleId>,
        outputs: &[&Tensor],
        references: &[&Tensor],
    ) -> Result<()> {
        let Some(all) = self.gates.labels.clone() else { return Ok(()) };
        let labels = match sample {
            Some(sample) => all
                .get(sample.index..=sample.index)
                .with_context(|| format!("there are {}, and more samples", all.len()))?,
            None => &all[..],
        };
        let (output, reference) = izip!(outputs, references)
            .find(|(output, reference)| {
                output.len() == reference.len() && answer_count(output) == Some(labels.len())
            })
            .with_context(|| match sample {
                Some(_) => "no output has one row of class scores, or one class, for each sample".into(),
                None => format!("there are {}, and no output has as many rows of class scores", labels.len()),
            })?;
        let width = output.len() / labels.len().max(1);
        if let Some(label) = labels.iter().find(|&&label| width > 1 && label >= width) {
            bail!("one is {label}, and the model has {width} classes, counted from 0");
        }
        for (right, tensor) in self.right.iter_mut().zip([output, reference]) {
            let values = tensor.scalars().map(|value| value.to_f64()).collect_vec();
            let answers = values
                .chunks(width.max(1))
                .map(|row| if width > 1 { top(row) } else { Some(row[0] as usize) });
            *right += answers.zip(labels).filter(|(answer, label)| *answer == Some(**label)).count();
        }
        self.labelled += labels.len();
        Ok(())
    }

    /// The samples that were added. An inference that is no part of a data set counts as one.
    pub fn samples(&self) -> usize {
        self.samples
    }

    /// Each output's figures: those of its worst sample, with the top-1 agreement and the detections of all.
    pub fn outputs(&self) -> Vec<Deviation> {
        self.tallies.iter().map(Tally::deviation).collect()
    }

    /// The samples with the largest errors, the worst first.
    pub fn worst_samples(&self) -> &[WorstSample] {
        &self.worst
    }

    /// Both sides' accuracy, if there are labels.
    pub fn accuracy(&self) -> Option<Accuracy> {
        let share = |count: f64| count / self.labelled as f64;
        let [model, reference] = self.right.map(|count| count as f64);
        (self.labelled > 0).then(|| Accuracy {
            model: share(model),
            reference: share(reference),
            drop: share(reference - model),
        })
    }

    /// The least share of any output's answers that are the reference's.
    pub fn top1_agreement(&self) -> Option<f64> {
        self.tallies.iter().filter_map(Tally::agreement).reduce(f64::min)
    }

    /// The worst output's root mean square error. Lost channels or NaN in any sample make it infinite.
    pub(crate) fn typical_error(&self) -> f64 {
        let typical = |tally: &Tally| {
            let squares =
                tally.errors.iter().map(|error| error * error).sum::<f64>() / tally.errors.len() as f64;
            let unmatched = tally.matches.as_ref().map_or(0.0, Matches::unmatched_share);
            if tally.worst_error.is_finite() { squares.sqrt().max(unmatched) } else { f64::INFINITY }
        };
        self.tallies.iter().map(typical).fold(0.0, f64::max)
    }

    /// Fails if labels are left over, which shows that they are not those of these samples.
    pub fn check_complete(&self) -> Result<()> {
        let (given, used) = (self.gates.labels.as_ref().map_or(0, |labels| labels.len()), self.labelled);
        ensure!(
            given == used,
            ErrorKind::BadInput.error(format!("there are {given} labels for {used} samples"))
        );
        Ok(())
    }

    /// A sentence for each output that is beyond `max_error` in any sample.
    pub fn error_faults(&self, max_error: f64) -> Vec<String> {
        let fault = |tally: &Tally| {
            let deviation = tally.deviation();
            let fault = deviation.fault(max_error)?;
            let over = tally.errors.iter().filter(|&&error| error > max_error).count();
            let is_pooled = tally.worst_error.is_finite()
                && (tally.is_discrete || tally.worst.fault(max_error).is_none());
            Some(match tally.worst_name.as_ref().filter(|_| !is_pooled) {
                Some(name) if over > 1 => format!("in {name}, the worst of {over} such samples, {fault}"),
                Some(name) => format!("in {name}, {fault}"),
                None => fault,
            })
        };
        // The outputs of one detector would each say the same of its detections.
        self.tallies
            .iter()
            .filter_map(fault)
            .unique_by(|fault| fault.split_once("` lacks ").map_or(fault.clone(), |(_, rest)| rest.into()))
            .collect()
    }

    /// A sentence for each gate that is missed. It is an error if one cannot be applied.
    pub fn gate_faults(&self) -> Result<Vec<String>> {
        let mut faults = Vec::new();
        if let Some(min) = self.gates.min_top1 {
            let none = "no output holds class scores, classes or detections, so there is no top-1 agreement";
            self.top1_agreement().with_context(|| ErrorKind::BadOption.error(none))?;
            faults.extend(
                self.disagreements(min, false)
                    .map(|fact| format!("{fact}, and {} is required", percent(min))),
            );
        }
        if let Some((max, Accuracy { model, reference, drop })) = self.gates.max_drop.zip(self.accuracy())
            && drop > max
        {
            let [model, reference, max] = [model, reference, max].map(percent);
            faults.push(format!(
                "the top-1 accuracy falls from {reference} to {model}, and a drop of {max} is allowed"
            ));
        }
        Ok(faults)
    }

    /// A sentence for each classifier's output whose top-1 is too often another.
    pub fn poor_top1(&self) -> Vec<String> {
        self.disagreements(POOR_TOP1, true).collect()
    }

    /// What a pass should not hide.
    pub fn warnings(&self) -> Vec<String> {
        let poor = self.disagreements(POOR_TOP1, false).filter(|_| self.gates.min_top1.is_none());
        let doubt = self.accuracy().filter(|accuracy| accuracy.reference < 0.25).map(|Accuracy { reference, .. }| {
            format!("the reference itself is right on only {}, so check the labels' order and the preprocessing", percent(reference))
        });
        poor.map(|fact| format!("{fact}, which is poor if it holds the model's answers"))
            .chain(doubt)
            .collect()
    }

    fn disagreements(&self, min: f64, only_classifiers: bool) -> impl Iterator<Item = String> {
        let tallies = self
            .tallies
            .iter()
            .filter(move |tally| !only_classifiers || tally.is_one_row && tally.matches.is_none());
        tallies.filter_map(move |tally| {
            let share = tally.agreement().filter(|&share| share < min - f64::EPSILON)?;
            Some(format!("`{}` has a top-1 agreement of only {}", tally.worst.name, percent(share)))
        })
    }
}

/// How many answers an output holds: rows of class scores, or classes.
fn answer_count(output: &Tensor) -> Option<usize> {
    if output.dtype().is_float() {
        classes(output.shape()).map(|classes| output.len() / classes)
    } else {
        Some(output.len())
    }
}

fn percent(share: f64) -> String {
    format!("{}%", (1e4 * share).round() / 1e2)
}
