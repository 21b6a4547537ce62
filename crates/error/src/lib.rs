//! The kinds of truexec's errors, and remedies that each front end spells in its own way.
//!
//! Every crate returns `anyhow::Error`. [`ErrorKind::of`] says what went wrong, under any context that
//! was added on the way. A remedy names an [`Opt`] and never a flag, so that the same error can advise
//! `--max-shapes`, `--maxShapes` or `max_shapes=`; [`spell`] writes it for one front end.
//!
//! ```
//! use anyhow::{Context, Result, ensure};
//! use truexec_error::{ErrorKind, Opt};
//!
//! fn check(length: usize) -> Result<()> {
//!     let too_long = || ErrorKind::BadInput.error(format!("{length} tokens are too many"));
//!     ensure!(length <= 128, too_long().remedy("raise {}", [Opt::MaxShapes]));
//!     Ok(())
//! }
//!
//! let error = check(384).context("cannot run").unwrap_err();
//! assert_eq!(ErrorKind::of(&error), ErrorKind::BadInput);
//! assert_eq!(format!("{error:#}"), "cannot run: 384 tokens are too many; raise the option max_shapes");
//! ```

mod error;
mod message;
mod spelling;

pub use error::{Error, ErrorKind, OrKind, spell};
pub use message::{Mention, Message};
pub use spelling::{Neutral, Opt, Spelling, Tool};
