//! Ranks that come and go a machine at a time.

use std::ops::Range;
use std::time::Duration;

use trainer_base::Fault;

use super::{Action, Coordinator, Ending};

impl Coordinator {
    /// A machine has arrived. Each of its ranks joins between two steps, once it is ready.
    pub fn add_ranks(&mut self, now: Duration, ranks: Range<usize>) {
        self.now = now;
        if matches!(self.ending, None | Some(Ending::Finished)) {
            ranks.for_each(|rank| self.start(rank));
        }
    }

    /// A machine has gone, so its ranks are not replaced. `remedy` says what happens instead.
    pub fn remove_ranks(
        &mut self,
        now: Duration,
        ranks: Range<usize>,
        fault: Fault,
        remedy: String,
    ) {
        self.now = now;
        let may_skip_digests = self.may_skip_digests();
        let gone: Vec<_> =
            ranks.filter_map(|rank| Some((rank, self.rank_table.vacate(rank)?))).collect();
        let job = self.backlog.jobs.front().map(|pending| &pending.job);
        let place = job.map_or((self.planner.committed.cursor.step, 0), |job| job.place);
        let fault = fault.at_step(job.and_then(|job| job.task.step()));
        let recovery = if !matches!(self.ending, None | Some(Ending::Finished)) {
            Ok("The run is ending.".into())
        } else if self.rank_table.processes().next().is_none() {
            Err("No rank is left.".into())
        } else if gone.iter().any(|(_, process)| process.is_ready) {
            // One that keeps coming and going would otherwise hold the run at one step forever.
            self.failure_counts.add_passing(place, fault.kind, self.generation).map(|()| remedy)
        } else {
            Ok(remedy)
        };
        self.apply_recovery(fault, None, recovery);
        for (rank, process) in gone {
            self.actions.push_back(Action::Kill { rank });
            if process.is_member() {
                self.halt_with(may_skip_digests).forget(rank);
            }
        }
    }

    /// While it is held, no step is taken.
    pub fn hold(&mut self, is_held: bool) {
        self.is_held = is_held;
        if is_held {
            self.halt();
        }
    }

    /// These ranks are not to blame for the time so far: their machine's connection is busy with a
    /// copy of the state, or is quiet and has a deadline of its own.
    pub fn excuse(&mut self, now: Duration, ranks: Range<usize>) {
        for rank in ranks {
            if let Some(process) = self.rank_table.get(rank) {
                process.health.hear(now);
                process.health.note_progress(now);
            }
        }
    }
}
