//! Reads a GPU's state through NVML. It never changes a setting.

use crate::Properties;
use anyhow::{Context, Result};
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};

/// Being idle, and a clock that a user has set, are not among them.
const THROTTLE_REASONS: [(ThrottleReasons, &str); 6] = [
    (ThrottleReasons::SW_POWER_CAP, "power cap"),
    (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "power brake"),
    (ThrottleReasons::SW_THERMAL_SLOWDOWN, "thermal slowdown"),
    (ThrottleReasons::HW_THERMAL_SLOWDOWN, "hardware thermal slowdown"),
    (ThrottleReasons::HW_SLOWDOWN, "hardware slowdown"),
    (ThrottleReasons::SYNC_BOOST, "sync boost"),
];

/// NVML, attached to one GPU.
#[derive(Debug)]
pub struct Monitor {
    nvml: Nvml,
    index: u32,
    /// NVML's name for our MIG instance, if the GPU is partitioned.
    mig_uuid: Option<String>,
}

/// A GPU's state at one moment. `None` is a figure that this board does not give.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reading {
    /// The SMs' clock.
    pub clock_mhz: Option<f64>,
    /// The memory's clock.
    pub memory_clock_mhz: Option<f64>,
    /// The chip's temperature.
    pub temperature_celsius: Option<f64>,
    /// The board's power.
    pub power_watts: Option<f64>,
    /// The share of the recent past in which any kernel ran, from 0 to 1. A MIG instance has none.
    pub utilization: Option<f64>,
    /// Why the clock is held down, such as `power cap`.
    pub throttle_reasons: Option<Vec<&'static str>>,
}

/// A process with a context on the GPU. This process is among them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// Its id as the driver sees it, which in a container may be the host's.
    pub pid: u32,
    /// Its program, if that can be seen from here.
    pub name: Option<String>,
    /// Whether it draws, as a display server does.
    pub graphics: bool,
}

impl Monitor {
    /// Fails where NVML is absent or does not know the GPU, as on many Jetson boards.
    pub fn open(gpu: &Properties) -> Result<Self> {
        // The unversioned name comes only with the toolkit.
        let nvml = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init();
        let nvml = nvml.context("NVML (libnvidia-ml.so.1), which comes with the driver, was not found")?;
        let index = match nvml.device_by_pci_bus_id(gpu.bus_id.as_str()).and_then(|device| device.index()) {
            // A virtual machine may hide the bus, and a lone GPU is not in doubt.
            Err(_) if nvml.device_count().is_ok_and(|count| count == 1) => 0,
            found => found.with_context(|| format!("NVML does not know the GPU at {}", gpu.bus_id))?,
        };
        let mig_mode = nvml.device_by_index(index).and_then(|device| device.mig_mode());
        let mig_uuid = mig_mode.is_ok_and(|mode| mode.current != 0).then(|| format!("MIG-{}", gpu.uuid));
        Ok(Self { nvml, index, mig_uuid })
    }

    /// The state now.
    pub fn read(&self) -> Reading {
        let Some(device) = self.device() else { return Reading::default() };
        let named = |active: ThrottleReasons| {
            THROTTLE_REASONS
                .iter()
                .filter(|(reason, _)| active.contains(*reason))
                .map(|(_, name)| *name)
                .collect()
        };
        let rates = self.partition().and_then(|partition| partition.utilization_rates().ok());
        Reading {
            clock_mhz: device.clock_info(Clock::SM).ok().map(f64::from),
            memory_clock_mhz: device.clock_info(Clock::Memory).ok().map(f64::from),
            temperature_celsius: device.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
            power_watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
            utilization: rates.map(|rates| f64::from(rates.gpu) / 1e2),
            throttle_reasons: device.current_throttle_reasons().ok().map(named),
        }
    }

    /// The energy used since the driver was loaded. Asking takes milliseconds, so it is not part of a reading.
    pub fn energy_joules(&self) -> Option<f64> {
        self.device()?.total_energy_consumption().ok().map(|millijoules| millijoules as f64 / 1e3)
    }

    /// The SMs' max clock.
    pub fn max_clock_mhz(&self) -> Option<f64> {
        self.device()?.max_clock_info(Clock::SM).ok().map(f64::from)
    }

    /// The processes on the GPU, unless the driver will not say. Under MIG they are those of our own instance:
    /// the others have SMs and memory of their own.
    pub fn processes(&self) -> Option<Vec<Process>> {
        let partition = self.partition()?;
        let describe = |info: ProcessInfo, graphics| Process {
            pid: info.pid,
            name: self.nvml.sys_process_name(info.pid, 128).ok(),
            graphics,
        };
        let computing =
            partition.running_compute_processes().ok()?.into_iter().map(|info| describe(info, false));
        let drawing =
            partition.running_graphics_processes().into_iter().flatten().map(|info| describe(info, true));
        Some(computing.chain(drawing).collect())
    }

    /// The whole board, whose clocks and power all MIG instances share.
    fn device(&self) -> Option<Device<'_>> {
        self.nvml.device_by_index(self.index).ok()
    }

    /// The part that our kernels run on.
    fn partition(&self) -> Option<Device<'_>> {
        match &self.mig_uuid {
            Some(uuid) => self.nvml.device_by_uuid(uuid.as_str()).ok(),
            None => self.device(),
        }
    }
}
