//! When each request arrives, and which is the last.
//!
//! Paced and random arrivals are fixed in advance and never wait for a result, so a stall shows in the
//! latency of every request that arrived during it.

use truexec_report::Arrivals;

use crate::options::Length;

/// The requests of one run, which its streams take in turn. Times are milliseconds from its start.
pub(crate) struct Schedule {
    arrivals: Arrivals,
    length: Length,
    random: fastrand::Rng,
    issued: usize,
    next_arrival_ms: f64,
}

impl Schedule {
    /// With [`Length::Settled`] it never ends by itself.
    pub(crate) fn new(arrivals: Arrivals, length: Length, seed: u64) -> Self {
        Self { arrivals, length, random: fastrand::Rng::with_seed(seed), issued: 0, next_arrival_ms: 0.0 }
    }

    /// When the next request arrives, or arrived; `None` if there is no other.
    pub(crate) fn take(&mut self, now_ms: f64) -> Option<f64> {
        let (arrival_ms, gap_ms) = match self.arrivals {
            Arrivals::Paced { per_second } => (self.next_arrival_ms, 1e3 / per_second),
            Arrivals::Poisson { per_second } => {
                (self.next_arrival_ms, -(1.0 - self.random.f64()).ln() * 1e3 / per_second)
            }
            _ => (now_ms, 0.0),
        };
        let is_over = match self.length {
            Length::Settled => false,
            Length::Iterations(count) => self.issued >= count,
            Length::AtLeast(time, count) => {
                self.issued >= count.max(1) && arrival_ms.max(now_ms) >= 1e3 * time.as_secs_f64()
            }
        };
        (!is_over).then(|| {
            (self.issued, self.next_arrival_ms) = (self.issued + 1, arrival_ms + gap_ms);
            arrival_ms
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    fn arrivals(arrivals: Arrivals, length: Length) -> Vec<f64> {
        let mut schedule = Schedule::new(arrivals, length, 1);
        std::iter::from_fn(|| schedule.take(0.0)).collect()
    }

    #[test]
    fn a_run_lasts_for_its_time_and_its_count() {
        let (paced, second) = (Arrivals::Paced { per_second: 4.0 }, Duration::from_secs(1));
        assert_eq!(arrivals(paced, Length::AtLeast(second, 0)), [0.0, 250.0, 500.0, 750.0]);
        assert_eq!(arrivals(paced, Length::AtLeast(second, 6)).len(), 6);
        assert_eq!(arrivals(paced, Length::AtLeast(Duration::ZERO, 0)).len(), 1);
        assert_eq!(arrivals(Arrivals::Serial, Length::Iterations(3)).len(), 3);
    }

    #[test]
    fn poisson_gaps_are_exponential() {
        let times = arrivals(Arrivals::Poisson { per_second: 100.0 }, Length::Iterations(20_001));
        let longer_than_mean = times.windows(2).filter(|pair| pair[1] - pair[0] > 10.0).count();
        assert!((times[20_000] / 200_000.0 - 1.0).abs() < 0.02);
        assert!((longer_than_mean as f64 / 20_000.0 - (-1f64).exp()).abs() < 0.01);
    }
}
