//! Requests whose inputs differ: a data set that is replayed, or shapes in rotation. What a shape costs
//! once is kept apart from what it costs every time.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools;
use truexec_engine::Shapes;
use truexec_quant::{Feed, Samples, Thinned};
use truexec_report::{MixedShape, Report};

use crate::bench::{Bench, check_finite};
use crate::facts::{Positions, note_compilation};
use crate::inputs::{Inputs, shapes_of};
use crate::options::Options;
use crate::phase::elapsed_ms;

/// The inputs that requests take in turn.
pub(crate) struct Traffic {
    entries: Vec<Entry>,
    /// The entry that a profile is of: the first of the largest.
    profiled: usize,
    taken: AtomicUsize,
}

pub(crate) struct Entry {
    pub(crate) feed: Feed,
    /// Its position in the report's mix.
    pub(crate) place: usize,
}

impl Traffic {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn take(&self) -> &Entry {
        &self.entries[self.taken.fetch_add(1, Ordering::Relaxed) % self.len()]
    }

    pub(crate) fn rewind(&self) {
        self.taken.store(0, Ordering::Relaxed);
    }

    pub(crate) fn profiled(&self) -> &Feed {
        &self.entries[self.profiled].feed
    }
}

impl Bench {
    /// Has the requests of every later run take the inferences of a data set in turn, one at a time on each stream.
    ///
    /// They are held in memory, so that no reading is timed. Of a large set, evenly spaced ones are kept.
    pub fn replay(&mut self, mut samples: Samples) -> Result<()> {
        let mut kept = Thinned::default();
        samples.by_ref().try_for_each(|feed| feed.map(|feed| kept.push(feed)))?;
        let (count, offered) = (kept.feeds.len(), kept.offered);
        let mut checksum = blake3::Hasher::new();
        kept.feeds.iter().flatten().for_each(|(_, tensor)| _ = checksum.update(tensor.bytes()));
        let values =
            format!("a data set of {} samples, checksum {:.8}", samples.read(), checksum.finalize().to_hex());
        let shapes = kept.feeds.iter().map(|feed| shapes_of(feed)).collect_vec();
        let distinct = shapes.iter().unique().collect_vec();
        let place = |own: &Shapes| distinct.iter().position(|known| *known == own).unwrap_or_default();
        let entries =
            kept.feeds.into_iter().zip(&shapes).map(|(feed, own)| Entry { feed, place: place(own) });
        self.set_traffic(entries.collect(), distinct.len() > 1)?;

        self.facts.inputs.iter_mut().for_each(|input| input.values.clone_from(&values));
        self.facts.notes.extend(samples.notes());
        if count < offered {
            self.facts.notes.push(format!(
                "To bound the memory, {count} of the {offered} inferences are replayed, evenly spaced."
            ));
        }
        Ok(())
    }

    /// Measures one request at a time, each in the next of `shapes`, on generated inputs.
    ///
    /// A request's latency is that of [`Context::run`](truexec_engine::Context::run): it includes changing
    /// the shape and reading the outputs.
    pub fn run_mixed(&mut self, shapes: &[Shapes], options: &Options) -> Result<Report> {
        // Every shape is checked against the range before any is compiled.
        let generate = |(place, shapes): (usize, &Shapes)| {
            let inputs = Inputs { shapes: shapes.clone(), seed: options.seed, ..Inputs::default() };
            let completed =
                inputs.complete(&self.engine).with_context(|| format!("cannot mix in {shapes}"))?;
            Ok(Entry { feed: completed.tensors, place })
        };
        let entries = shapes.iter().enumerate().map(generate).collect::<Result<_>>()?;
        let mut mixed = self.with_new_context()?;
        mixed.set_traffic(entries, true)?;
        mixed.run(options)
    }

    /// Runs and checks the first inference of each place.
    fn set_traffic(&mut self, entries: Vec<Entry>, is_mixed: bool) -> Result<()> {
        ensure!(!entries.is_empty(), "there are no requests to measure");
        let elements = |entry: &Entry| entry.feed.iter().map(|(_, tensor)| tensor.len()).sum::<usize>();
        let profiled =
            entries.iter().position_min_by_key(|entry| std::cmp::Reverse(elements(entry))).unwrap_or(0);
        let (context, facts) = (&mut self.contexts[0], &mut self.facts);
        let (mut mix, mut computed, mut positions) =
            (Vec::<MixedShape>::new(), Vec::new(), Positions::default());
        for (position, Entry { feed, place }) in entries.iter().enumerate() {
            if *place == mix.len() {
                let (began, compiled) = (Instant::now(), self.engine.compilations());
                let (outputs, first_use_ms) = (context.run(feed)?, elapsed_ms(began));
                note_compilation(facts, self.engine.compilations() > compiled, first_use_ms);
                let (mut own, shapes) = (MixedShape::default(), shapes_of(feed));
                (own.shapes, own.batch) = (shapes.to_string(), self.engine.batch_of(&shapes));
                own.first_use_ms =
                    mix.iter().all(|earlier| earlier.shapes != own.shapes).then_some(first_use_ms);
                own.plan = (position == profiled).then(|| context.executed()).transpose()?;

                let mut check = check_finite(&outputs, context);
                if !check.passed {
                    check.detail = format!("at {}, {}", own.shapes, check.detail);
                    facts.checks.retain(|earlier| !earlier.passed);
                    facts.checks.push(check);
                }
                computed.push(context.summary().clone());
                mix.push(own);
            }
            positions.add(feed, &computed[*place], mix[*place].batch);
        }
        facts.padding = positions.padding();
        if is_mixed {
            // No one plan or batch stands for the run.
            (facts.plan, facts.batch, facts.mix) = (None, None, mix);
        }
        self.traffic = Some(Traffic { entries, profiled, taken: AtomicUsize::new(0) });
        Ok(())
    }
}
