//! Counts failures, to decide when to stop retrying.

use trainer_base::FaultKind;
use trainer_base::limits::{FRUITLESS_RECOVERIES, TRIES};

/// A job's position in the run: the steps up to and including it, and the other jobs since the last
/// step.
pub(crate) type Place = (u64, u64);

#[derive(Default)]
pub(crate) struct FailureCounts {
    furthest: Place,
    /// With the generation of each, so that ranks that fail together count as one try.
    faults: Vec<(Place, FaultKind, u64)>,
}

impl FailureCounts {
    /// Work that is only redone after a rollback resets no count.
    pub fn commit(&mut self, place: Place) {
        if place > self.furthest {
            self.furthest = place;
            self.faults.retain(|(failed_at, ..)| *failed_at > place);
        }
    }

    /// Notes a fault, and says why the run must end, if it must.
    pub fn add(&mut self, place: Place, kind: FaultKind, generation: u64) -> Result<(), String> {
        let in_all = self.add_passing(place, kind, generation);
        if self.faults.iter().filter(|fault| (fault.0, fault.1) == (place, kind)).count() >= TRIES {
            return Err(format!("The same work has failed in this way {TRIES} times."));
        }
        in_all
    }

    /// As [`add`](Self::add), for a fault that the current work cannot have caused.
    pub fn add_passing(
        &mut self,
        place: Place,
        kind: FaultKind,
        generation: u64,
    ) -> Result<(), String> {
        if !self.faults.contains(&(place, kind, generation)) {
            self.faults.push((place, kind, generation));
        }
        if self.faults.len() >= FRUITLESS_RECOVERIES {
            return Err(format!(
                "The run has made no progress through {FRUITLESS_RECOVERIES} faults."
            ));
        }
        Ok(())
    }
}
