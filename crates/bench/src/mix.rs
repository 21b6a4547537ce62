//! Requests of several shapes in rotation, on one context. What a shape costs once is kept apart from
//! what it costs every time.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use truexec_engine::{Context, Engine, Shapes};
use truexec_quant::Feed;
use truexec_report::{Arrivals, MixedShape, Report, Sample, Stop};

use crate::bench::{Bench, check_finite, wall_seconds};
use crate::inputs::{Inputs, shapes_of};
use crate::options::{Length, Options};
use crate::phase::{elapsed_ms, request};
use crate::schedule::Schedule;
use crate::stream::timed;
use crate::telemetry::Sensors;

/// The median of a mixture never settles, so the default lengths are fixed.
const LENGTH: Duration = Duration::from_secs(3);
const WARM_UP: Duration = Duration::from_millis(300);

impl Bench {
    /// Measures one request at a time, each in the next of `shapes`, on generated inputs.
    ///
    /// A request's latency is that of [`Context::run`]: it includes changing the shape and reading the outputs.
    pub fn run_mixed(&mut self, shapes: &[Shapes], options: &Options) -> Result<Report> {
        ensure!(!shapes.is_empty(), "a mix needs at least one shape");
        let mut report = self.prepare(options)?;
        let load = &mut report.load;
        let is_plain =
            load.streams == 1 && load.arrivals.rate().is_none() && load.idle_ms == 0.0 && !options.profile;
        ensure!(is_plain, "a mix of shapes runs one request at a time, with no rate, idle time or profile");
        load.arrivals = Arrivals::Serial;

        // Every shape is checked against the range before any is compiled.
        let generate = |shapes: &Shapes| {
            let inputs = Inputs { shapes: shapes.clone(), seed: options.seed, ..Inputs::default() };
            Ok(inputs.complete(&self.engine).with_context(|| format!("cannot mix in {shapes}"))?.tensors)
        };
        let feeds: Vec<Feed> = shapes.iter().map(generate).collect::<Result<_>>()?;
        let mut context = self.engine.context()?;
        feeds.iter().try_for_each(|feed| use_first(&self.engine, &mut context, feed, &mut report))?;

        let (samples, telemetry) = Sensors::open(&report.device).watch(|| {
            let mut rotate = |length| rotate(&mut context, &feeds, length, &report, options);
            rotate(Length::AtLeast(options.warm_up.unwrap_or(WARM_UP), 0))?;
            rotate(if options.length == Length::Settled {
                Length::AtLeast(LENGTH, feeds.len())
            } else {
                options.length
            })
        })?;
        ensure!(!samples.is_empty(), "interrupted during the warm-up, before anything was timed");
        report.stop = Some(match options.length {
            _ if options.interrupt.is_raised() => Stop::Interrupted,
            Length::Iterations(_) => Stop::Iterations,
            _ => Stop::Duration,
        });
        report.wall_seconds = Some(wall_seconds(&samples, Arrivals::Serial));
        (report.samples, report.telemetry) = (samples.into_iter().collect(), telemetry);
        // No one plan or batch stands for the run.
        (report.plan, report.batch) = (None, None);
        report.analyze();
        Ok(report)
    }
}

/// Runs and checks the first inference of one place in the rotation.
fn use_first(engine: &Engine, context: &mut Context, feed: &Feed, report: &mut Report) -> Result<()> {
    let began = Instant::now();
    let (outputs, first_use_ms) = (context.run(feed)?, elapsed_ms(began));
    let mut place = MixedShape::default();
    let shapes = shapes_of(feed);
    (place.shapes, place.batch) = (shapes.to_string(), engine.batch_of(&shapes));
    place.first_use_ms =
        report.mix.iter().all(|earlier| earlier.shapes != place.shapes).then_some(first_use_ms);

    let mut check = check_finite(&outputs, context);
    if !check.passed {
        check.detail = format!("at {}, {}", place.shapes, check.detail);
        report.checks.retain(|earlier| !earlier.passed);
        report.checks.push(check);
    }
    report.mix.push(place);
    Ok(())
}

fn rotate(
    context: &mut Context,
    feeds: &[Feed],
    length: Length,
    report: &Report,
    options: &Options,
) -> Result<(Instant, Vec<Sample>)> {
    let (began, mut schedule, mut samples) =
        (Instant::now(), Schedule::new(Arrivals::Serial, length, 0), Vec::new());
    while let Some(start_ms) = schedule.take(elapsed_ms(began)).filter(|_| !options.interrupt.is_raised()) {
        context.set_inputs(&feeds[samples.len() % feeds.len()])?;
        context.submit(request(&report.load))?;
        let timing = context.collect()?;
        context.outputs()?;
        let mut sample = timed(timing, start_ms, elapsed_ms(began));
        sample.latency_ms = sample.end_ms - start_ms;
        samples.push(sample);
    }
    Ok((began, samples))
}
