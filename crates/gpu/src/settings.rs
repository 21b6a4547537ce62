//! What `TRUEXEC_TUNING` asks of the tuner: a comma-separated list of a number, `log`, `check` and `sms=N`.

use anyhow::{Context, Result};

const VARIABLE: &str = "TRUEXEC_TUNING";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// How many tactics to time for each kernel, instead of the usual number.
    pub candidates: Option<usize>,
    /// Whether to print every timing.
    pub logs: bool,
    /// For tests: candidates come from all over the list, each is checked, and a wrong one is an error.
    pub checks_all: bool,
    /// For tests: as if the GPU had no more SMs than this, so that small problems give a CTA several tiles.
    pub max_sms: Option<usize>,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Self::parse(&std::env::var(VARIABLE).unwrap_or_default())
    }

    fn parse(text: &str) -> Result<Self> {
        let mut settings = Self::default();
        for word in text.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            match word {
                "log" => settings.logs = true,
                "check" => settings.checks_all = true,
                _ => {
                    let (field, number) = match word.strip_prefix("sms=") {
                        Some(number) => (&mut settings.max_sms, number),
                        None => (&mut settings.candidates, word),
                    };
                    let wrong = || {
                        format!(
                            "{VARIABLE} holds `{word}`; it takes a number of tactics, `log`, `check` and `sms=N`"
                        )
                    };
                    *field = Some(number.parse().ok().filter(|&count| count > 0).with_context(wrong)?);
                }
            }
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_combine_and_a_stray_one_is_named() {
        let settings = Settings::parse("log, 40,sms=3").unwrap();
        assert_eq!(
            settings,
            Settings { candidates: Some(40), logs: true, checks_all: false, max_sms: Some(3) }
        );
        assert!(Settings::parse("0").unwrap_err().to_string().contains("holds `0`"));
    }
}
