//! How the run responds to each fault: a retry, a skipped sample, a new process, a rollback or the
//! end.

use trainer_base::limits::{BAD_STEPS_TOGETHER, TRIES};
use trainer_base::{Fault, FaultKind};

use super::{Action, Coordinator, Ending, FailedOrder};
use crate::backlog::Fallback;
use crate::rank_table::named;
use crate::skipped::allowance;
use crate::{BadSample, FailedWork, Notice, RankFacts, TRAINING_SET, Task};

/// What is done about a fault, or why nothing more can be; a sentence either way.
type Recovery = Result<String, String>;

impl Coordinator {
    pub(super) fn admit(&mut self, rank: usize, rank_facts: &RankFacts) {
        let differing =
            self.rank_facts.iter().find(|&(field, it)| rank_facts.get(field) != Some(it));
        let Some((field, expected)) = differing else { return self.enlist(rank) };
        let found = rank_facts.get(field).map_or("nothing", String::as_str);
        let message =
            format!("it is refused: its {field} has {found}, and the run's has {expected}");
        self.lose(rank, Fault::new(FaultKind::Mismatch, message));
    }

    pub(super) fn on_failed_order(&mut self, rank: usize, number: Option<u64>, fault: Fault) {
        // This covers a timed-out wait too: peers of a rank that has reported a failure wait in
        // vain.
        if self.failed_order.as_ref().is_some_and(|it| Some(it.number) <= number) {
            return;
        }
        match number {
            _ if fault.kind == FaultKind::RankStall => self.halt().stall = Some(fault),
            None => self.lose(rank, fault),
            Some(number) => self.failed_order = Some(FailedOrder { number, rank, fault }),
        }
    }

    /// Handles a failure of the oldest job.
    pub(super) fn handle_failure(&mut self, FailedOrder { rank, fault, .. }: FailedOrder) {
        let mut fault = fault.at_step(self.backlog.jobs[0].job.task.step());
        let failed_work = self.failed_work(0);
        // Every rank sees the same reduced gradient, so the first to say so is not its cause.
        fault.rank = (fault.kind != FaultKind::NonFinite).then_some(rank);
        let recovery = match (fault.kind, fault.index.filter(|_| fault.sample_is_bad)) {
            (_, Some(index)) => self.skip_sample(
                index,
                fault.sample.as_deref(),
                "It failed again in a fresh instance",
            ),
            (FaultKind::NonFinite, _) if self.backlog.jobs[0].was_not_finite => {
                self.backlog.jobs[0].fallback = Fallback::Probe(fault);
                self.halt();
                return;
            }
            (FaultKind::NonFinite, _) => {
                (self.backlog.jobs[0].was_not_finite, self.halt().saves_failed_state) =
                    (true, true);
                Ok("The step is retried.".into())
            }
            (FaultKind::Io, _) => return self.try_again(fault),
            // The rank has tried a fresh instance already.
            _ => return self.give_up(fault, failed_work),
        };
        self.apply_recovery(fault, failed_work, recovery);
        self.halt();
    }

    /// Retries the oldest job, after a fault that may pass and that a new process would not fix.
    pub(super) fn try_again(&mut self, fault: Fault) {
        let job = self.backlog.jobs.front().map(|pending| &pending.job);
        let place = job.map_or((self.planner.committed.cursor.step, 0), |job| job.place);
        let fault = fault.at_step(job.and_then(|job| job.task.step()));
        let tries = self.failure_counts.add(place, fault.kind, self.backlog.generation);
        self.apply_recovery(
            fault,
            self.failed_work(0),
            tries.map(|()| "The work is retried.".into()),
        );
        self.halt();
    }

    /// `proof` says how the sample is known to be at fault.
    fn skip_sample(&mut self, index: u64, name: Option<&str>, proof: &str) -> Recovery {
        let (set, schedule) = (self.backlog.jobs[0].job.task.set(), &self.planner.schedule);
        let sample = BadSample { set, index, name: name.map_or(index.to_string(), str::to_owned) };
        let train_length = self.planner.cursor.train_length;
        let length = if set == TRAINING_SET { train_length } else { schedule.eval_length };
        let allowed = allowance(schedule.limits.bad_samples, length);

        let (committed, found) =
            (&self.planner.skipped_samples, &mut self.backlog.jobs[0].bad_samples);
        let new = found.iter().chain([&sample]).map(|it| (it.set, it.index));
        let holes =
            new.filter(|it| !committed.holes.contains(it)).chain(committed.holes.iter().copied());
        let count = holes.filter(|hole| hole.0 == set).count();
        if count > allowed && committed.place_of(&sample).is_none() {
            return Err(format!(
                "{proof}, but no more samples may be skipped ({allowed} allowed by \
                 limits.bad_samples)."
            ));
        }
        found.push(sample);
        Ok(format!("{proof}, so it is skipped ({count} of {allowed} allowed). Training continues."))
    }

    /// For the oldest job, once each sample has been tried alone. Unless some sample is finite, the
    /// model or the loss may be the cause, so none is blamed.
    pub(super) fn judge_probe(&mut self) {
        let (failed_work, pending) = (self.failed_work(0), &mut self.backlog.jobs[0]);
        let Fallback::Probe(fault) = std::mem::take(&mut pending.fallback) else { return };
        let has_finite_sample = pending.outcomes().any(|(_, it)| it.has_finite_sample);
        let suspects = pending.outcomes().flat_map(|(_, it)| it.not_finite.clone());
        let mut suspects: Vec<_> = suspects.filter(|_| has_finite_sample).collect();
        suspects.sort_by_key(|suspect| suspect.index);
        suspects.dedup_by_key(|suspect| suspect.index);
        if suspects.is_empty() {
            let recovery = self.skip_step();
            self.apply_recovery(fault.clone(), failed_work.clone(), recovery);
        }
        for suspect in suspects {
            let proof = "The sample is non-finite on its own, even with the initial weights";
            let index = suspect.index.unwrap_or_default();
            let recovery = self.skip_sample(index, suspect.sample.as_deref(), proof);
            let ends_run = recovery.is_err();
            self.apply_recovery(suspect.at_step(fault.step), failed_work.clone(), recovery);
            if ends_run {
                break;
            }
        }
        self.halt();
    }

    fn skip_step(&mut self) -> Recovery {
        let pending = &mut self.backlog.jobs[0];
        let (skipped, allowed) =
            (&self.planner.committed.skipped_steps, self.planner.schedule.limits.bad_steps);
        let is_recent = |step: &&u64| **step + 2 * BAD_STEPS_TOGETHER as u64 > pending.job.place.0;
        let together = 1 + skipped.iter().rev().take_while(is_recent).count();
        let advice = "Try a lower optimizer.lr, optimizer.clip_norm, or normalized inputs.";
        if skipped.len() >= allowed {
            Err(format!("No more than {allowed} steps may be skipped (limits.bad_steps). {advice}"))
        } else if together >= BAD_STEPS_TOGETHER {
            Err(format!(
                "{together} of the latest steps were non-finite, so the run has diverged. {advice}"
            ))
        } else {
            pending.fallback = Fallback::Skip;
            let count = skipped.len() + 1;
            Ok(format!(
                "It is non-finite again, so the step is skipped ({count} of {allowed} allowed)."
            ))
        }
    }

    /// Kills a rank's process, and replaces it if it should be.
    pub(super) fn lose(&mut self, rank: usize, fault: Fault) {
        let Some((process, failed_starts)) = self.rank_table.remove(rank) else { return };
        let may_skip_digests = self.may_skip_digests();
        let is_work = |&at: &usize| !matches!(self.backlog.jobs[at].job.task, Task::Verify { .. });
        let owed = self.backlog.owed_by(rank).find(is_work).filter(|_| process.has_joined);
        let job = owed.map(|at| &self.backlog.jobs[at].job);
        let place = job.map_or((self.planner.committed.cursor.step, 0), |job| job.place);
        let fault = fault.on_rank(rank).at_step(job.and_then(|job| job.task.step()));

        let left = self.rank_table.processes().count();
        // A run that is only finishing may yet have to roll back, and then needs its ranks.
        let is_wanted = matches!(self.ending, None | Some(Ending::Finished));
        // If the work is the cause after all, the next rank that it kills ends the run.
        let is_given_up = process.has_joined
            && self.rank_table.count_loss(rank, place) >= TRIES
            && self.rank_table.processes().any(|(_, other)| other.has_joined);
        let recovery = if !is_wanted {
            Ok("The run is ending, so it is not replaced.".into())
        } else if is_given_up {
            self.failure_counts.add_passing(place, fault.kind, self.backlog.generation).map(|()| {
                format!(
                    "It has been lost {TRIES} times on the same work, so the run continues with \
                     fewer ranks ({left})."
                )
            })
        } else if process.has_joined {
            let tries = self.failure_counts.add(place, fault.kind, self.backlog.generation);
            tries.map(|()| "The rank is replaced.".into())
        } else if failed_starts < TRIES {
            Ok("The rank is restarted.".into())
        } else if left > 0 {
            Ok(format!(
                "It has failed to start {TRIES} times, so the run continues with fewer ranks \
                 ({left})."
            ))
        } else {
            Err(format!("It has failed to start {TRIES} times, and no rank is left."))
        };
        let is_replaced = is_wanted && !is_given_up && recovery.is_ok() && failed_starts < TRIES;
        self.apply_recovery(fault, owed.and_then(|at| self.failed_work(at)), recovery);
        self.actions.push_back(Action::Kill { rank });
        if process.is_member() {
            self.halt_with(may_skip_digests).forget(rank);
        }
        if is_replaced {
            self.start(rank);
        }
    }

    /// Returns whether all ranks have the same result, and rolls back if not.
    pub(super) fn all_agree<T: PartialEq>(&mut self, results: Vec<(usize, T)>) -> bool {
        if results.iter().all(|(_, result)| *result == results[0].1) {
            return true;
        }
        let votes = |result: &T| results.iter().filter(|(_, other)| other == result).count();
        let odd = results.iter().filter(|(_, result)| 2 * votes(result) <= results.len());
        let odd: Vec<_> = odd.map(|&(rank, _)| rank).collect();
        self.diverge(&odd, odd.len() < results.len());
        false
    }

    /// `is_outvoted` says that some other state is known to be the right one.
    pub(super) fn diverge(&mut self, ranks: &[usize], is_outvoted: bool) {
        let message = match (ranks, is_outvoted) {
            ([_], true) => {
                "its state differs from the run's, which it should equal bit for bit".into()
            }
            (_, true) => format!("the states of {} differ from the run's", named(ranks)),
            (_, false) => {
                format!("the states of {} differ, and should be equal bit for bit", named(ranks))
            }
        };
        let step = self.planner.committed.cursor.step;
        let mut fault = Fault::new(FaultKind::Divergence, message).at_step(Some(step));
        fault.rank = ranks.first().copied().filter(|_| ranks.len() == 1);
        self.divergences += 1;
        let back = self.verified.state_digest.step;
        let recovery = match self.divergences {
            ..TRIES => Ok(format!("All ranks roll back to step {back}, which was verified.")),
            _ => Err(format!(
                "This has happened {TRIES} times since step {back}: suspect the hardware."
            )),
        };
        self.apply_recovery(fault, None, recovery);
        self.roll_back();
    }

    /// Finite gradients have taken a weight past the largest float.
    pub(super) fn overflow(&mut self) {
        let fault = Fault::new(
            FaultKind::NonFinite,
            "the weights have overflowed, so the run has diverged",
        );
        let step = Some(self.planner.committed.cursor.step);
        self.abort_and_roll_back(fault.at_step(step).noting("Try a lower optimizer.lr."));
    }

    fn failed_work(&self, at: usize) -> Option<FailedWork> {
        let job = &self.backlog.jobs.get(at)?.job;
        let steps_before = job.place.0 - u64::from(job.task.step().is_some());
        let order = self.backlog.whole_order(at, &self.planner.skipped_samples);
        Some(FailedWork { order, steps_before, revision: self.planner.cursor.revision.clone() })
    }

    pub(super) fn apply_recovery(
        &mut self,
        fault: Fault,
        failed_work: Option<FailedWork>,
        recovery: Recovery,
    ) {
        match recovery {
            Ok(message) => {
                self.is_recovering = true;
                self.record(Notice::Fault {
                    fault: fault.noting(message),
                    failed_work,
                    ends_run: false,
                });
            }
            Err(why) => self.give_up(fault.noting(why), failed_work),
        }
    }

    pub(super) fn give_up(&mut self, fault: Fault, failed_work: Option<FailedWork>) {
        let ends_run = !matches!(self.ending, Some(Ending::Failed(_)));
        self.record(Notice::Fault { fault: fault.clone(), failed_work, ends_run });
        self.end(Ending::Failed(fault));
    }

    /// The first failure outranks a stop, and a stop outranks a finish that may be rolled back.
    pub(super) fn end(&mut self, ending: Ending) {
        if !matches!(self.ending, Some(Ending::Failed(_))) {
            self.ending = Some(ending);
        }
        self.halt();
    }
}
