//! An error's kind, which is given where the cause is known and found again under any context.

use crate::{Mention, Message, Spelling};
use std::fmt;

/// What went wrong, as far as a caller can act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option is malformed, is missing, or does not fit the model or another option.
    BadOption,
    /// Input data has the wrong name, type, shape or values. The engine is still good for other inputs.
    BadInput,
    /// A model's or an engine's file is damaged or of another format, or was rewritten while in use.
    BadModel,
    /// The model could be read, but has operators, types or shapes that cannot be built.
    UnsupportedModel,
    /// The memory of the device or the host, or the limit that was set, is too small.
    OutOfMemory,
    /// There is no such GPU, or its driver or NVRTC is missing or too old.
    DeviceUnavailable,
    /// The GPU failed while in use. CUDA does not recover from that until the process is restarted.
    DeviceLost,
    /// A file could not be read or written.
    Io,
    /// Calls came in the wrong order, such as asking for outputs before an inference.
    BadCall,
    /// The data gave a size that nothing bounds, and it outgrew the caller's memory. Preparing again gives larger layouts.
    CapacityExceeded,
    /// None of the others.
    Other,
}

impl ErrorKind {
    /// The kind of `error`, whatever context it has been given.
    pub fn of(error: &anyhow::Error) -> Self {
        Self::known(error).unwrap_or(Self::Other)
    }

    fn known(error: &anyhow::Error) -> Option<Self> {
        let own = error.downcast_ref::<Error>().map(|error| error.kind);
        own.or_else(|| error.is::<std::io::Error>().then_some(Self::Io))
    }

    /// An error of this kind. It goes wherever a message does: into `bail!`, `ensure!` or `context`.
    pub fn error(self, message: impl Into<Message>) -> Error {
        Error { kind: self, message: message.into(), replaced: None }
    }
}

/// A message with a kind.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Message,
    /// The error without a kind that this one stands for, whose causes are now its own.
    replaced: Option<anyhow::Error>,
}

impl Error {
    /// Adds what to do about it, as [`Message::remedy`] does.
    #[doc(hidden)]
    pub fn remedy(self, template: &'static str, mentions: impl IntoIterator<Item: Into<Mention>>) -> Self {
        Self { message: self.message.remedy(template, mentions), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(formatter)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.replaced.as_ref()?.source()
    }
}

/// Gives a kind to all the errors of a call at once.
pub trait OrKind<T> {
    /// An error that has no kind yet gets this one. Its text stays as it is.
    fn or_kind(self, kind: ErrorKind) -> anyhow::Result<T>;
}

impl<T> OrKind<T> for anyhow::Result<T> {
    fn or_kind(self, kind: ErrorKind) -> Self {
        self.map_err(|error| match ErrorKind::known(&error) {
            Some(_) => error,
            None => Error { kind, message: error.to_string().into(), replaced: Some(error) }.into(),
        })
    }
}

/// The `{:#}` form of `error`, with its remedy in a front end's own words.
pub fn spell(error: &anyhow::Error, spelling: &dyn Spelling) -> String {
    let text = format!("{error:#}");
    match error.downcast_ref::<Error>() {
        Some(own) => text.replacen(&own.to_string(), &own.message.spell(spelling), 1),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Opt;
    use anyhow::{Context, Result, anyhow};

    struct Flags;

    impl Spelling for Flags {
        fn option(&self, option: Opt, value: Option<&str>) -> String {
            format!("--{}={}", option.name(), value.unwrap_or("..."))
        }
    }

    #[test]
    fn the_kind_nearest_to_the_cause_wins_and_the_text_stays() {
        let plain: Result<()> = Err(anyhow!("no header").context("cannot load"));
        let error = plain.or_kind(ErrorKind::BadModel).context("at start").or_kind(ErrorKind::BadOption);
        let error = error.unwrap_err();
        assert_eq!(ErrorKind::of(&error), ErrorKind::BadModel);
        assert_eq!(format!("{error:#}"), "at start: cannot load: no header");

        let missing = std::fs::read("").context("cannot load").or_kind(ErrorKind::BadModel).unwrap_err();
        assert_eq!((ErrorKind::of(&missing), missing.is::<std::io::Error>()), (ErrorKind::Io, true));
        assert_eq!(ErrorKind::of(&anyhow!("unknown")), ErrorKind::Other);
    }

    #[test]
    fn a_remedy_is_spelled_as_a_cause_and_as_a_context() {
        let open = || {
            let mentions = [Opt::Dims.set_to("n=8"), Opt::Shapes.into()];
            ErrorKind::BadOption.error("`{}` is open").remedy("give {} or {}", mentions)
        };
        let spelled = "`{}` is open; give --dims=n=8 or --shapes=...";
        assert_eq!(spell(&anyhow!(open()).context("no build"), &Flags), format!("no build: {spelled}"));
        assert_eq!(spell(&anyhow!("why").context(open()), &Flags), format!("{spelled}: why"));
        assert_eq!(spell(&None::<()>.with_context(open).unwrap_err(), &Flags), spelled);
    }
}
