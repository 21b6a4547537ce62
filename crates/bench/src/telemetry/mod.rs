//! Reads the GPU's state beside a run, from NVML and from a Jetson's sysfs. It changes no setting, and
//! says what it could not see.

mod jetson;
mod sharing;

use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use truexec_cuda::Monitor;
use truexec_report::{DeviceKind, DeviceSummary, Process, Reading, Telemetry};

use crate::phase::elapsed_ms;
use jetson::Jetson;

const PERIOD: Duration = Duration::from_millis(10);
/// The energy counter and the list of processes take milliseconds to read.
const ENERGY_EVERY: usize = 5;
const PROCESSES_EVERY: usize = 100;

#[derive(Default)]
pub(crate) struct Sensors {
    is_gpu: bool,
    nvml: Option<Monitor>,
    jetson: Option<Jetson>,
}

impl Sensors {
    pub(crate) fn open(device: &DeviceSummary) -> Self {
        if device.kind != DeviceKind::Cuda {
            return Self::default();
        }
        let gpus = truexec_cuda::gpus().unwrap_or_default();
        let nvml = gpus.get(device.index.unwrap_or(0)).and_then(|gpu| Monitor::open(gpu).ok());
        Self { is_gpu: true, nvml, jetson: Jetson::find(Path::new("/sys")) }
    }

    /// Runs `work` under watch. It returns the moment that the readings' times count from, and its result.
    pub(crate) fn watch<T>(
        &self,
        work: impl FnOnce() -> Result<(Instant, T)>,
    ) -> Result<(T, Option<Telemetry>)> {
        if !self.is_gpu {
            return Ok((work()?.1, None));
        }
        let idle_utilization = sharing::idle_utilization(|| self.read().utilization, std::thread::sleep);
        let (began, (working, ended)) = (Instant::now(), mpsc::channel::<()>());
        let (outcome, mut telemetry) = std::thread::scope(|scope| {
            let sampler = scope.spawn(move || self.sample(began, &ended));
            let outcome = work();
            drop(working);
            (outcome, sampler.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let (origin, result) = outcome?;
        let origin_ms = 1e3 * (origin - began).as_secs_f64();
        telemetry.readings.iter_mut().for_each(|reading| reading.at_ms -= origin_ms);
        telemetry.idle_utilization = idle_utilization;
        Ok((result, Some(telemetry)))
    }

    fn sample(&self, began: Instant, ended: &Receiver<()>) -> Telemetry {
        let (mut telemetry, mut others) = (Telemetry::default(), None::<Vec<Process>>);
        for tick in 0.. {
            let mut reading = self.read();
            reading.at_ms = elapsed_ms(began);
            if let Some(nvml) = &self.nvml {
                reading.energy_joules = (tick % ENERGY_EVERY == 0).then(|| nvml.energy_joules()).flatten();
                let listed = (tick % PROCESSES_EVERY == 0).then(|| sharing::other_processes(nvml)).flatten();
                others = others.into_iter().chain(listed).max_by_key(Vec::len);
            }
            telemetry.readings.push(reading);
            // A long run is read more seldom, so that its report stays small.
            if ended.recv_timeout(PERIOD.max(began.elapsed() / 1000)) != Err(RecvTimeoutError::Timeout) {
                break;
            }
        }
        self.describe(&mut telemetry, others);
        telemetry
    }

    fn read(&self) -> Reading {
        let mut reading = self.jetson.as_ref().map(Jetson::read).unwrap_or_default();
        if let Some(state) = self.nvml.as_ref().map(Monitor::read) {
            reading.clock_mhz = state.clock_mhz.or(reading.clock_mhz);
            reading.temperature_celsius = state.temperature_celsius.or(reading.temperature_celsius);
            reading.utilization = state.utilization.or(reading.utilization);
            (reading.memory_clock_mhz, reading.power_watts) = (state.memory_clock_mhz, state.power_watts);
            reading.throttle_reasons =
                state.throttle_reasons.into_iter().flatten().map(String::from).collect();
        }
        reading
    }

    /// Adds where the readings came from, and what is not in them.
    fn describe(&self, telemetry: &mut Telemetry, others: Option<Vec<Process>>) {
        let names = |flags: &[(&str, bool)]| {
            flags.iter().filter(|(_, holds)| *holds).map(|&(name, _)| name.into()).collect()
        };
        let lacks = |figure: fn(&Reading) -> Option<f64>| {
            telemetry.readings.iter().all(|reading| figure(reading).is_none())
        };
        telemetry.unseen = names(&[
            ("clocks", lacks(|reading| reading.clock_mhz)),
            (
                "throttle reasons",
                self.nvml.as_ref().is_none_or(|nvml| nvml.read().throttle_reasons.is_none()),
            ),
            ("temperature", lacks(|reading| reading.temperature_celsius)),
            ("energy", lacks(|reading| reading.energy_joules)),
            ("the list of processes", others.is_none()),
        ]);
        telemetry.sources = names(&[("NVML", self.nvml.is_some()), ("sysfs", self.jetson.is_some())]);
        let from_sysfs = || self.jetson.as_ref()?.max_clock_mhz();
        telemetry.max_clock_mhz = self.nvml.as_ref().and_then(Monitor::max_clock_mhz).or_else(from_sysfs);
        telemetry.other_processes = others.unwrap_or_default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn watch(jetson: Option<Jetson>) -> Telemetry {
        Sensors { is_gpu: true, nvml: None, jetson }.watch(|| Ok((Instant::now(), ()))).unwrap().1.unwrap()
    }

    #[test]
    fn what_cannot_be_read_is_named() {
        assert_eq!(
            watch(None).unseen,
            ["clocks", "throttle reasons", "temperature", "energy", "the list of processes"]
        );

        let board = jetson::tests::board(jetson::tests::ORIN);
        std::fs::write(board.path().join("class/devfreq/17000000.gpu/device/load"), "0").unwrap();
        let telemetry = watch(Jetson::find(board.path()));
        assert_eq!((telemetry.readings[0].clock_mhz, telemetry.max_clock_mhz), (Some(306.0), Some(1300.5)));
        assert_eq!(telemetry.unseen, ["throttle reasons", "energy", "the list of processes"]);
    }
}
