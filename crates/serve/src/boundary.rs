//! What crosses a boundary with C: strings, arrays and shapes do, and panics do not.

use anyhow::{Context, Result, anyhow, ensure};
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use truexec_error::ErrorKind;

/// Runs `job`, and turns a panic into an error.
pub fn catching_panics<T>(job: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(anyhow!("truexec has a bug, please report it: {}", text.unwrap_or("a panic")))
    })
}

/// Drops what C was handed as a pointer. A panic has been printed, and there is no one to return it to.
///
/// # Safety
/// It must be null, or have come from a box and not be used again.
pub unsafe fn release<T>(object: *mut T) {
    if !object.is_null() {
        // SAFETY: the caller vouches for it.
        _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(object) })));
    }
}

/// `text` for C. A zero in it, which would end it early, is spelled out.
pub fn c_string(text: impl AsRef<str>) -> CString {
    CString::new(text.as_ref().replace('\0', "\\0")).unwrap_or_default()
}

/// The string at `text`, which messages call `what`.
///
/// # Safety
/// It must be null, or end with a zero and live for `'a`.
pub unsafe fn text_from_c<'a>(text: *const c_char, what: &str) -> Result<&'a str> {
    ensure!(!text.is_null(), ErrorKind::BadCall.error(format!("{what} is null")));
    // SAFETY: the caller vouches for it.
    let text = unsafe { CStr::from_ptr(text) };
    text.to_str().ok().with_context(|| ErrorKind::BadCall.error(format!("{what} is not UTF-8: {text:?}")))
}

/// The array at `start`, which messages call `what`. An empty one may be null.
///
/// # Safety
/// It must be null, or hold `count` elements and live for `'a`.
pub unsafe fn slice_from_c<'a, T>(start: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    ensure!(!start.is_null(), ErrorKind::BadCall.error(format!("{what} is null")));
    ensure!(
        count <= isize::MAX as usize / size_of::<T>(),
        ErrorKind::BadCall.error(format!("{what} cannot have {count} elements"))
    );
    // SAFETY: the caller vouches for it.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// The shape of the tensor `name`, unless a size is negative.
pub fn shape_from_c(name: &str, sizes: &[i64]) -> Result<Vec<usize>> {
    let shape = sizes.iter().map(|&size| size.try_into().ok()).collect::<Option<_>>();
    shape.with_context(|| ErrorKind::BadInput.error(format!("`{name}` has a negative size: {sizes:?}")))
}

/// A shape as C APIs take it, with -1 for a size that is `None`.
pub fn shape_to_c(sizes: &[impl Copy + Into<Option<usize>>]) -> Vec<i64> {
    sizes.iter().map(|&size| size.into().map_or(-1, |size| size as i64)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_with_its_text() {
        let literal = catching_panics::<()>(|| panic!("no tile")).unwrap_err();
        let formatted = catching_panics::<()>(|| panic!("no {}", std::hint::black_box("tile"))).unwrap_err();
        for error in [literal, formatted] {
            assert_eq!(error.to_string(), "truexec has a bug, please report it: no tile");
        }
    }
}
