//! A Jetson's clock, load and temperature from sysfs, where NVML is absent or partial.
//!
//! The files are those of NVIDIA's Jetson Linux guide. They are tested on copies of that layout only.

use std::path::{Path, PathBuf};

use truexec_report::Reading;

/// The GPU's devfreq node is named after its address and its chip, or just `gpu`.
const GPU_NAMES: [&str; 4] = ["gpu", "gp10b", "gv11b", "ga10b"];

pub(super) struct Jetson {
    devfreq: PathBuf,
    load: Option<PathBuf>,
    temperature: Option<PathBuf>,
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn number(file: &Path) -> Option<f64> {
    std::fs::read_to_string(file).ok()?.trim().parse().ok()
}

impl Jetson {
    /// `None` on any other machine.
    pub(super) fn find(sys: &Path) -> Option<Self> {
        let is_gpu = |node: &PathBuf| {
            node.file_name().is_some_and(|name| {
                name.to_string_lossy().split(['.', '-']).any(|part| GPU_NAMES.contains(&part))
            })
        };
        let devfreq = entries(&sys.join("class/devfreq")).into_iter().find(is_gpu)?;
        let loads = [
            devfreq.join("device/load"),
            sys.join("devices/gpu.0/load"),
            sys.join("devices/platform/gpu.0/load"),
        ];
        let is_gpu_zone = |zone: &PathBuf| {
            std::fs::read_to_string(zone.join("type"))
                .is_ok_and(|name| name.to_lowercase().starts_with("gpu-therm"))
        };
        let zone = entries(&sys.join("class/thermal")).into_iter().find(is_gpu_zone);
        Some(Self {
            load: loads.into_iter().find(|file| file.exists()),
            temperature: zone.map(|zone| zone.join("temp")),
            devfreq,
        })
    }

    /// The files hold hertz, tenths of a percent, and thousandths of a degree.
    pub(super) fn read(&self) -> Reading {
        let mut reading = Reading::default();
        reading.clock_mhz = number(&self.devfreq.join("cur_freq")).map(|hertz| hertz / 1e6);
        reading.utilization = self.load.as_deref().and_then(number).map(|load| load / 1e3);
        // A zone whose rail is off reads -256 degrees.
        let temperature = self.temperature.as_deref().and_then(number);
        reading.temperature_celsius =
            temperature.map(|milli| milli / 1e3).filter(|&celsius| celsius > -100.0);
        reading
    }

    /// The highest clock of the present power mode.
    pub(super) fn max_clock_mhz(&self) -> Option<f64> {
        number(&self.devfreq.join("max_freq")).map(|hertz| hertz / 1e6)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub const ORIN: &[(&str, &str)] = &[
        ("class/devfreq/15340000.vic/cur_freq", "115200000"),
        ("class/devfreq/17000000.gpu/cur_freq", "306000000"),
        ("class/devfreq/17000000.gpu/max_freq", "1300500000"),
        ("class/devfreq/17000000.gpu/device/load", "995"),
        ("class/thermal/thermal_zone0/type", "cpu-thermal"),
        ("class/thermal/thermal_zone0/temp", "60000"),
        ("class/thermal/thermal_zone1/type", "gpu-thermal"),
        ("class/thermal/thermal_zone1/temp", "47500"),
    ];
    const XAVIER: &[(&str, &str)] = &[
        ("class/devfreq/17000000.gv11b/cur_freq", "1377000000"),
        ("devices/gpu.0/load", "120"),
        ("class/thermal/thermal_zone1/type", "GPU-therm"),
        ("class/thermal/thermal_zone1/temp", "-256000"),
    ];

    pub fn board(files: &[(&str, &str)]) -> tempfile::TempDir {
        let sys = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = sys.path().join(name);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, format!("{text}\n")).unwrap();
        }
        sys
    }

    #[test]
    fn each_generation_is_read_in_its_units() {
        let read = |files| {
            let reading = Jetson::find(board(files).path()).map(|jetson| jetson.read())?;
            Some([reading.clock_mhz, reading.utilization, reading.temperature_celsius])
        };
        assert_eq!(read(ORIN), Some([Some(306.0), Some(0.995), Some(47.5)]));
        assert_eq!(read(XAVIER), Some([Some(1377.0), Some(0.12), None]));
        assert_eq!(read(&ORIN[..1]), None);
    }
}
