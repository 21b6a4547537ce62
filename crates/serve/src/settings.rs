//! The options of a build and its device, as a C caller or a server's configuration gives them.

use anyhow::Result;
use truexec_build::Options;
use truexec_engine::{Device, DeviceChoice};

/// The options that the command takes several times. A map has each key once, so `;` separates their values.
const REPEATED: [&str; 6] = ["prepare", "pin", "pins", "functions", "include", "exclude"];

/// How to get an engine from a file.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The device, if one was named.
    pub device: Option<DeviceChoice>,
    /// How a model is built.
    pub options: Options,
    /// The names of those of `options` that were set.
    pub(crate) given: Vec<String>,
}

impl Settings {
    /// Sets `device`, or an option of `truexec build`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let (name, value) = (name.trim(), value.trim());
        if name == "device" {
            self.device = Some(value.parse()?);
            return Ok(());
        }
        self.given.push(name.into());
        if !REPEATED.contains(&name) {
            return self.options.set(name, value);
        }
        let mut values = value.split(';').map(str::trim).filter(|value| !value.is_empty());
        values.try_for_each(|value| self.options.set(name, value))
    }

    /// Opens the device that was named, or else the best one.
    pub fn open_device(&self) -> Result<Device> {
        Device::open(self.device.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_option_takes_several_values_at_once() -> Result<()> {
        let mut settings = Settings::default();
        settings.set("prepare", "x:1x8; x:2x8;")?;
        settings.set(" device ", "cuda:1")?;
        assert_eq!(settings.options.engine.prepared_shapes, ["x:1x8".parse()?, "x:2x8".parse()?]);
        assert_eq!((settings.device, settings.given), (Some(DeviceChoice::Cuda(1)), vec!["prepare".into()]));
        Ok(())
    }
}
