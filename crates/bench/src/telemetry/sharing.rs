//! Whether the GPU has another user. This process never counts as one, nor does a MIG neighbour.
//!
//! In a container the driver's list of processes may be empty or carry the host's ids, so there is a
//! second test that needs no list: leave the GPU idle, and see whether it is.

use std::time::Duration;

use truexec_cuda::Monitor;
use truexec_report::Process;
use truexec_stats::median;

const POLL: Duration = Duration::from_millis(10);
/// A Jetson's load is that of an instant, so one reading of zero is not enough.
const QUIET_POLLS: usize = 4;
/// NVML averages over as much as a second, which may still hold our own last work.
const MAX_POLLS: usize = 140;
const TELLING_POLLS: usize = 20;

/// The utilization that remains once our own work has left the readings. A quiet GPU ends the wait early.
pub(super) fn idle_utilization(
    mut read: impl FnMut() -> Option<f64>,
    sleep: impl Fn(Duration),
) -> Option<f64> {
    let mut readings = Vec::new();
    while readings.len() < MAX_POLLS {
        readings.push(read()?);
        if readings.ends_with(&[0.0; QUIET_POLLS]) {
            return Some(0.0);
        }
        sleep(POLL);
    }
    median(readings.split_off(MAX_POLLS - TELLING_POLLS))
}

pub(super) fn other_processes(nvml: &Monitor) -> Option<Vec<Process>> {
    let listed =
        nvml.processes()?.into_iter().map(|listed| process(Some(listed.pid), listed.name, listed.graphics));
    without_own(listed.collect(), std::process::id())
}

fn process(pid: Option<u32>, name: Option<String>, graphics: bool) -> Process {
    let mut process = Process::default();
    (process.pid, process.name, process.graphics) = (pid, name, graphics);
    process
}

/// `None` if the list cannot be complete, since nothing in it can be us.
fn without_own(listed: Vec<Process>, own_pid: u32) -> Option<Vec<Process>> {
    let (mut drawing, mut computing): (Vec<_>, Vec<_>) =
        listed.into_iter().partition(|process| process.graphics);
    drawing.retain(|drawn| computing.iter().all(|process| process.pid != drawn.pid));
    match computing.iter().position(|process| process.pid == Some(own_pid)) {
        Some(own) => _ = computing.remove(own),
        None if computing.is_empty() && drawing.is_empty() => return None,
        // The ids are the host's. One of them is ours, and none of them names a process here.
        None => {
            computing.pop();
            computing
                .iter_mut()
                .chain(&mut drawing)
                .for_each(|other| *other = process(None, None, other.graphics));
        }
    }
    Some([computing, drawing].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_last_work_is_not_another_users() {
        let after_our_work = |level: f64| {
            let mut readings = std::iter::repeat_n(1.0, 100).chain(std::iter::repeat(level));
            idle_utilization(|| readings.next(), drop)
        };
        assert_eq!([0.0, 0.12].map(after_our_work), [Some(0.0), Some(0.12)]);
        assert_eq!(idle_utilization(|| None, drop), None);
    }

    #[test]
    fn our_own_process_is_never_another() {
        let others = |listed: &[(u32, bool)]| {
            let listed = listed.iter().map(|&(pid, graphics)| process(Some(pid), None, graphics)).collect();
            without_own(listed, 7)
                .map(|others| others.iter().map(|other| (other.pid, other.graphics)).collect())
        };
        assert_eq!(others(&[(7, false), (7, true)]), Some(vec![]));
        assert_eq!(
            others(&[(7, false), (9, false), (3, true)]),
            Some(vec![(Some(9), false), (Some(3), true)])
        );
        assert_eq!(others(&[(5001, false)]), Some(vec![]));
        assert_eq!(
            others(&[(5001, false), (5002, false), (40, true)]),
            Some(vec![(None, false), (None, true)])
        );
        assert_eq!(others(&[]), None);
    }
}
