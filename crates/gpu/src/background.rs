//! Tunes a shape that runs on generic kernels, once it has shown that it comes back.

use crate::build::{Kernels, Timing, Uploaded};
use crate::library::Library;
use anyhow::Result;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::JoinHandle;
use truexec_backend::OnProgress;

/// Tuning takes seconds of the GPU, which only a shape of many requests earns back.
const HOT_REQUESTS: usize = 256;
/// They have a pool of their own, since a request's new shape needs the usual one.
const COMPILING_THREADS: usize = 2;

/// The tuned kernels of a plan, and the thread that makes them.
pub struct BackgroundTuner {
    shared: Arc<Shared>,
    /// `None` if it is tuned only on demand.
    requests: Option<AtomicUsize>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    uploaded: Arc<Uploaded>,
    kernels: OnceLock<Kernels>,
    is_cancelled: AtomicBool,
}

impl BackgroundTuner {
    pub fn new(uploaded: &Arc<Uploaded>, tunes_in_background: bool) -> Self {
        let shared =
            Shared { uploaded: uploaded.clone(), kernels: OnceLock::new(), is_cancelled: false.into() };
        Self {
            shared: Arc::new(shared),
            requests: tunes_in_background.then(AtomicUsize::default),
            thread: Mutex::default(),
        }
    }

    pub fn kernels(&self) -> Option<&Kernels> {
        self.shared.kernels.get()
    }

    /// Counts a request, and starts the tuning when that is due. A GPU tunes one shape at a time.
    pub fn count_request(&self) {
        let is_hot =
            self.requests.as_ref().is_some_and(|requests| requests.fetch_add(1, Relaxed) >= HOT_REQUESTS);
        let Some(mut thread) = self.thread.try_lock().ok().filter(|thread| is_hot && thread.is_none()) else {
            return;
        };
        let is_tuning = &self.shared.uploaded.device.is_tuning;
        if self.kernels().is_none() && !is_tuning.swap(true, Relaxed) {
            let shared = self.shared.clone();
            *thread = std::thread::Builder::new()
                .name("truexec-tuner".into())
                .spawn(move || shared.in_background())
                .ok();
            is_tuning.fetch_and(thread.is_some(), Relaxed);
        }
    }

    /// Waits until it has kernels. Returns whether it had none.
    pub fn finish(&self, progress: OnProgress) -> Result<bool> {
        let (had_none, mut thread) =
            (self.kernels().is_none(), self.thread.lock().unwrap_or_else(PoisonError::into_inner));
        _ = thread.take().map(JoinHandle::join);
        if self.kernels().is_none() {
            self.shared.tune(Timing::Kept, progress)?;
        }
        Ok(had_none)
    }
}

impl Shared {
    /// If it fails, as it does without NVRTC or for lack of memory, the generic kernels go on. `finish` says why.
    fn in_background(&self) {
        if let Ok(pool) = rayon::ThreadPoolBuilder::new().num_threads(COMPILING_THREADS).build() {
            _ = pool.install(|| self.tune(Timing::Disturbed, &|_| ()));
        }
        self.uploaded.device.is_tuning.store(false, Relaxed);
    }

    fn tune(&self, timing: Timing, progress: OnProgress) -> Result<()> {
        let mut library = Library::new(&self.uploaded.device, self.uploaded.target);
        library.is_cancelled = Some(&self.is_cancelled);
        _ = self.kernels.set(self.uploaded.specialized(&library, timing, None, progress)?);
        Ok(())
    }
}

impl Drop for BackgroundTuner {
    /// No thread may outlive the engine, whose library may be unloaded next.
    fn drop(&mut self) {
        self.shared.is_cancelled.store(true, Relaxed);
        _ = self.thread.get_mut().unwrap_or_else(PoisonError::into_inner).take().map(JoinHandle::join);
    }
}
