//! Warnings that are not yet faults: memory that keeps growing, and a slow rank.

use std::collections::BTreeMap;
use std::time::Duration;

use trainer_base::memory::Usage;

/// A rise is a quarter, and this much at the least.
const LEAST_RISE: u64 = 64 << 20;
/// The first rise may be the plans of an evaluation, or a prefetch that fills.
const QUIET_RISES: u32 = 1;

const WINDOW: Duration = Duration::from_secs(1);
const WINDOW_STEPS: u32 = 5;
const SLOW_WINDOWS: u32 = 3;
const SLOW_FACTOR: f64 = 2.0;

/// One process's memory, from its first step on.
#[derive(Default)]
pub(crate) struct Growth {
    pub has_stepped: bool,
    first: Option<Usage>,
    level: u64,
    planned: u64,
    rises: u32,
}

impl Growth {
    pub fn note(&mut self, usage: &Usage) -> Option<String> {
        let more_planned = usage.planned.saturating_sub(self.planned);
        self.planned = usage.planned;
        match self.first {
            Some(_) => self.level = self.level.saturating_add(more_planned),
            // A larger plan's memory starts untouched, so the reading before may be the truer one.
            None if self.has_stepped => {
                let level = usage.resident.max(self.level.saturating_add(more_planned));
                (self.first, self.level) = (Some(usage.clone()), level);
            }
            None => self.level = usage.resident,
        }
        let first = self.first.as_ref()?;
        if usage.resident.saturating_sub(self.level) < LEAST_RISE.max(self.level / 4) {
            return None;
        }
        (self.level, self.rises) = (usage.resident, self.rises + 1);
        let grown = |(owner, now): &(&String, &u64)| {
            now.saturating_sub(first.owners.get(*owner).copied().unwrap_or(0))
        };
        let (owner, held) =
            usage.owners.iter().max_by_key(grown).filter(|_| self.rises > QUIET_RISES)?;
        let [from, to, held] = [first.resident, usage.resident, *held].map(|bytes| bytes >> 20);
        Some(format!(
            "its memory keeps growing, from {from} MiB to {to} MiB; most of the growth is in \
             {owner} ({held} MiB)"
        ))
    }
}

#[derive(Default)]
struct Pace {
    busy: Duration,
    samples: usize,
    slow_windows: u32,
}

/// How long each rank of a generation takes per sample.
#[derive(Default)]
pub(crate) struct Paces {
    ranks: BTreeMap<usize, Pace>,
    steps: u32,
}

impl Paces {
    /// Takes each rank's time and samples in a step. Returns a rank once it is consistently slow.
    pub fn note(
        &mut self,
        step: impl Iterator<Item = (usize, Duration, usize)>,
    ) -> Option<(usize, String)> {
        for (rank, busy, samples) in step.filter(|&(.., samples)| samples > 0) {
            let pace = self.ranks.entry(rank).or_default();
            (pace.busy, pace.samples) = (pace.busy.saturating_add(busy), pace.samples + samples);
        }
        self.steps += 1;
        if self.steps < WINDOW_STEPS || self.ranks.values().all(|pace| pace.busy < WINDOW) {
            return None;
        }
        self.steps = 0;
        let each = |pace: &Pace| pace.busy.as_secs_f64() / pace.samples.max(1) as f64;
        let mut sorted: Vec<_> = self.ranks.values().map(each).collect();
        sorted.sort_by(f64::total_cmp);
        // The median of the ranks other than the slowest.
        let usual = sorted[(sorted.len() - 1) / 2];
        let mut warning = None;
        for (&rank, pace) in &mut self.ranks {
            let times = each(pace) / usual;
            let is_slow = times.is_finite() && times > SLOW_FACTOR;
            let has_been_named = pace.slow_windows >= SLOW_WINDOWS;
            let slow_windows = if is_slow || has_been_named { pace.slow_windows + 1 } else { 0 };
            *pace = Pace { slow_windows, ..Pace::default() };
            if slow_windows == SLOW_WINDOWS {
                let message = format!(
                    "it is steadily {times:.1} times slower than the others, which wait for it; look \
                     for other work on its cores or GPU, or for a slower disk"
                );
                warning = Some((rank, message));
            }
        }
        warning
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_stays_at_the_largest_number_is_not_growing() {
        let mut growth = Growth { has_stepped: true, ..Growth::default() };
        let usage = Usage {
            resident: u64::MAX,
            planned: 0,
            owners: [("a plugin".into(), u64::MAX)].into(),
        };
        assert!((0..5).all(|_| growth.note(&usage).is_none()));
    }

    #[test]
    fn a_rank_that_reports_the_longest_time_is_slow() {
        let (mut paces, step) = (Paces::default(), [(0, WINDOW, 1), (1, Duration::MAX, 1)]);
        let named = (0..WINDOW_STEPS * SLOW_WINDOWS).filter_map(|_| paces.note(step.into_iter()));
        assert!(named.map(|(rank, _)| rank).eq([1]));
    }
}
