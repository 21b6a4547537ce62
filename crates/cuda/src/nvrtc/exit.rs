//! Keeps a process that exits from destroying NVRTC's globals under a thread that still compiles.

use std::sync::{OnceLock, PoisonError, RwLock, RwLockReadGuard};

static COMPILING: RwLock<()> = RwLock::new(());
static PROCESS: OnceLock<u32> = OnceLock::new();

/// To be held during a compilation. NVRTC is loaded by then, so this handler runs before its destructors.
pub fn postpone() -> RwLockReadGuard<'static, ()> {
    PROCESS.get_or_init(|| {
        // SAFETY: the handler is a plain function, which the C library also runs if this one is unloaded.
        unsafe { libc::atexit(wait_for_compilations) };
        std::process::id()
    });
    COMPILING.read().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn wait_for_compilations() {
    // A forked child has the lock as it was, and none of the threads that hold it.
    if PROCESS.get() == Some(&std::process::id()) {
        std::mem::forget(COMPILING.write());
    }
}
