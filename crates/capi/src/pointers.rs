//! Checks of the caller's pointers, and the structs that say their own size.
//!
//! Each function relies on what the header asks: a pointer is null, or valid for what it is said to hold.

use anyhow::{Context, Result, ensure};
use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use truexec_engine::ErrorKind;
use truexec_serve::slice_from_c;

/// A greater `struct_size` was never set.
const MAX_STRUCT_BYTES: usize = 1024;

pub unsafe fn borrow<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: see the top of the file.
    unsafe { pointer.as_ref() }.with_context(|| ErrorKind::BadCall.error(format!("`{name}` is null")))
}

pub unsafe fn path<'a>(path: *const c_char) -> Result<&'a Path> {
    // SAFETY: see the top of the file.
    Ok(OsStr::from_bytes(unsafe { borrow(path, "path").map(|_| CStr::from_ptr(path)) }?.to_bytes()).as_ref())
}

/// Gives the caller a handle to what `make` makes, or null if that fails.
pub unsafe fn create<T>(handle: *mut *mut T, name: &str, make: impl FnOnce() -> Result<T>) -> Result<()> {
    ensure!(!handle.is_null(), ErrorKind::BadCall.error(format!("`{name}` is null")));
    // SAFETY: see the top of the file.
    unsafe {
        handle.write(std::ptr::null_mut());
        handle.write(Box::into_raw(Box::new(make()?)));
    }
    Ok(())
}

/// The `struct_size` at the start of a `T`, which a later header may have made longer than ours.
///
/// Once a struct has grown, this must take each earlier size too, and the missing fields count as zero.
unsafe fn struct_size<T>(start: *const T, name: &str) -> Result<usize> {
    // SAFETY: see the top of the file.
    let size = *unsafe { borrow(start.cast::<usize>(), name) }?;
    ensure!(
        (size_of::<T>()..=MAX_STRUCT_BYTES).contains(&size) && size.is_multiple_of(align_of::<T>()),
        ErrorKind::BadCall
            .error(format!("the `struct_size` of `{name}` is {size}; set it to the struct's sizeof"))
    );
    Ok(size)
}

/// The caller's array of `count` structs. Fields that this release does not know must be zero.
pub unsafe fn read_structs<'a, T>(start: *const T, count: usize, name: &str) -> Result<Vec<&'a T>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: see the top of the file. Each struct starts with its size, and is at least a `T`.
    unsafe {
        let stride = struct_size(start, name)?;
        let bytes = slice_from_c(start.cast::<u8>(), count.saturating_mul(stride), name)?;
        let read = |element: &'a [u8]| {
            let refusal = |why: &str| ErrorKind::BadCall.error(format!("an element of `{name}` {why}"));
            let own = element.as_ptr().cast::<T>();
            ensure!(struct_size(own, name)? == stride, refusal("has another `struct_size` than the first"));
            ensure!(
                element[size_of::<T>()..].iter().all(|&byte| byte == 0),
                refusal("uses a field of a later release; update the library")
            );
            Ok(&*own)
        };
        bytes.chunks_exact(stride).map(read).collect()
    }
}

/// Fills the caller's struct, but for its `struct_size`. Fields that this release does not know become zero.
pub unsafe fn write_struct<T>(target: *mut T, name: &str, value: T) -> Result<()> {
    // SAFETY: see the top of the file.
    unsafe {
        let size = struct_size(target, name)?;
        target.cast::<u8>().write_bytes(0, size);
        target.write(value);
        target.cast::<usize>().write(size);
    }
    Ok(())
}

/// The element at `index` of the engine's inputs or outputs.
pub fn nth<'a, T>(all: &'a [T], index: usize, role: &str) -> Result<&'a T> {
    let absent = || format!("there is no {role} {index}: there are {}, counted from 0", all.len());
    all.get(index).with_context(|| ErrorKind::BadCall.error(absent()))
}
