//! The kinds of truexec's errors.
//!
//! Every crate returns `anyhow::Error`. [`ErrorKind::of`] says what went wrong, under any context that was added on
//! the way.
//!
//! ```
//! use anyhow::{Context, Result, ensure};
//! use truexec_error::ErrorKind;
//!
//! fn check(length: usize) -> Result<()> {
//!     ensure!(length <= 128, ErrorKind::BadInput.error(format!("{length} tokens are too many")));
//!     Ok(())
//! }
//!
//! let error = check(384).context("cannot run").unwrap_err();
//! assert_eq!(ErrorKind::of(&error), ErrorKind::BadInput);
//! assert_eq!(format!("{error:#}"), "cannot run: 384 tokens are too many");
//! ```

// The hidden items are for truexec's own remedies. One names an `Opt` and never a flag, so that the same error can
// advise `--max-shapes`, `--maxShapes` or `max_shapes=`; `spell` writes it for one front end.

mod error;
mod message;
mod spelling;

pub use error::{Error, ErrorKind};
pub use message::Message;
#[doc(hidden)]
pub use {
    error::{OrKind, spell},
    message::Mention,
    spelling::{Neutral, Opt, Spelling, Tool},
};
