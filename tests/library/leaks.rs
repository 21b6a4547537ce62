//! Counts the memory of the heap, of the process and of the GPU across many inferences and loads.

use crate::{doubled, doubler, ids};
use anyhow::{Result, ensure};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicI64, Ordering};
use truexec_cuda::Gpu;
use truexec_engine::{Device, Engine};

struct Counting(AtomicI64);

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size() as i64, Ordering::Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size() as i64, Ordering::Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting(AtomicI64::new(0));

/// The process's own count also sees what the driver allocates. Only Linux has it.
fn resident_bytes() -> Option<i64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<i64>().ok()? * 1024)
}

pub fn nothing_leaks(device: &Device) -> Result<()> {
    let gpu = device.summary().index.map(Gpu::open).transpose()?;
    let used = || {
        let on_gpu = gpu.as_ref().map(Gpu::free_bytes).transpose()?.unwrap_or(0);
        anyhow::Ok([HEAP.0.load(Ordering::Relaxed), resident_bytes().unwrap_or(0), -(on_gpu as i64)])
    };
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("engine");
    doubler(device)?.save(&path)?;
    let work = |loads: usize, inferences: usize| {
        for _ in 0..loads {
            let mut context = Engine::load(&path, device)?.context()?;
            (0..inferences).try_for_each(|_| context.run(&ids(3, 4)).map(drop))?;
            ensure!(context.outputs()? == doubled(3, 4), "the outputs are wrong");
        }
        Ok(())
    };
    work(20, 20)?;
    let (before, inferences) = (used()?, if gpu.is_some() { 100_000 } else { 5_000 });
    work(200, 1)?;
    work(1, inferences)?;
    let after = used()?;
    // Each of the CPU's threads takes some scratch memory on its first job, whenever that comes.
    let scratch =
        if gpu.is_some() { 0 } else { std::thread::available_parallelism()?.get() as i64 * (16 << 10) };
    let allowed =
        [("the heap", scratch + (32 << 10)), ("the process", 8 << 20), ("the GPU's memory", 2 << 20)];
    for (position, (what, allowed)) in allowed.into_iter().enumerate() {
        let growth = after[position] - before[position];
        eprintln!("{what} grew by {growth} bytes over 200 loads and {inferences} inferences");
        ensure!(growth <= allowed, "{what} grew by {growth} bytes");
    }
    Ok(())
}
