//! Keeps the pool's threads awake from one kernel to the next. Waking one takes longer than many a kernel does.

use rayon::Yield;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A thread that has found no work for this long goes to sleep after all.
const MAX_SPIN: Duration = Duration::from_micros(300);

/// Runs that overlap keep the threads busy themselves, and would only wait for each other's spinning.
static IS_SPINNING: AtomicBool = AtomicBool::new(false);

struct Run;

impl Drop for Run {
    fn drop(&mut self) {
        IS_SPINNING.store(false, Relaxed);
    }
}

/// Runs `kernels` inside the pool, while its other threads look for work.
pub fn with_threads_awake<T: Send>(kernels: impl FnOnce() -> T + Send) -> T {
    rayon::scope(|_| {
        let run = (!IS_SPINNING.swap(true, Relaxed)).then(|| Run);
        for _ in (1..rayon::current_num_threads()).filter(|_| run.is_some()) {
            let own = rayon::current_thread_index();
            rayon::spawn(move || spin(own));
        }
        kernels()
    })
}

fn spin(leader: Option<usize>) {
    let mut idle_since = Instant::now();
    while IS_SPINNING.load(Relaxed)
        && idle_since.elapsed() < MAX_SPIN
        && rayon::current_thread_index() != leader
    {
        match rayon::yield_now() {
            Some(Yield::Executed) => idle_since = Instant::now(),
            _ => std::hint::spin_loop(),
        }
    }
}
