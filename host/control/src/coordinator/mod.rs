//! Assigns the planner's jobs to ranks, and commits each when all have done it.
//!
//! Every fault has the same recovery: halt the generation, agree on a state, and assign the same
//! jobs again. [`fault_policy`] decides what a fault means, and [`regroup`] does the recovery.

mod fault_policy;
mod machines;
mod regroup;

use std::collections::VecDeque;
use std::time::Duration;

use trainer_base::limits::ORDERS_AHEAD;
use trainer_base::{Fault, FaultKind};

use self::regroup::Regrouping;
use crate::backlog::{Backlog, Pending};
use crate::failure_counts::FailureCounts;
use crate::planner::{Job, Planner};
use crate::rank_table::{Answer, RankTable};
use crate::saving::Saving;
use crate::trends::Paces;
use crate::{
    CheckpointReason, Command, ControlPlugins, INITIAL_WEIGHTS, Notice, RankFacts, Report,
    SavePolicy, Schedule, SkippedSamples, Snapshot, StateId, Task,
};

/// What the driver must do, in this order.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Start a process for the rank. Nothing more may be passed on from an earlier one.
    Start {
        rank: usize,
    },
    Kill {
        rank: usize,
    },
    Send {
        rank: usize,
        command: Command,
    },
    Record(Notice),
    Save {
        snapshot: Box<Snapshot>,
        reason: CheckpointReason,
    },
    /// No action follows. The run stands at [`Coordinator::verified`].
    End(Ending),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Finished,
    Stopped,
    Failed(Fault),
}

pub struct Start {
    pub schedule: Schedule,
    pub saves: SavePolicy,
    /// On the driver's own machine.
    pub ranks: usize,
    pub rank_facts: RankFacts,
    pub snapshot: Snapshot,
    /// Copying the state takes so long that a lost rank's peers should not wait for it.
    pub is_state_large: bool,
    /// Each rank holds only a part of the optimizer's state.
    pub is_sharded: bool,
}

/// An order that a rank could not carry out.
struct FailedOrder {
    number: u64,
    rank: usize,
    fault: Fault,
}

/// Times are measured from its creation.
pub struct Coordinator {
    planner: Planner,
    backlog: Backlog,
    rank_table: RankTable,
    saving: Saving,
    failure_counts: FailureCounts,
    paces: Paces,
    rank_facts: RankFacts,
    now: Duration,
    generation: u64,
    /// `None` while a generation is running.
    regrouping: Option<Regrouping>,
    /// The latest state that its holders agreed on: where a rollback goes.
    verified: Snapshot,
    last_copy: StateId,
    /// The last copy named before all ranks had halted. A later one may yet be written, even if
    /// its job was dropped.
    last_settled_copy: StateId,
    /// Rollbacks to the verified state because ranks' states differed.
    divergences: usize,
    /// These two wait for the jobs before them, so that a fault's outcome does not depend on which
    /// report came first.
    failed_order: Option<FailedOrder>,
    planner_fault: Option<Fault>,
    is_recovering: bool,
    is_state_large: bool,
    /// Too few machines are present to begin a generation.
    is_held: bool,
    ending: Option<Ending>,
    has_ended: bool,
    actions: VecDeque<Action>,
}

impl Coordinator {
    pub fn new(
        Start { schedule, saves, ranks, rank_facts, snapshot, is_state_large, is_sharded }: Start,
    ) -> Self {
        let mut coordinator = Self {
            backlog: Backlog::new(schedule.batching, ranks, is_sharded),
            planner: Planner::new(schedule, snapshot.train_state.clone()),
            rank_table: RankTable::new(ranks),
            saving: Saving::new(saves),
            failure_counts: FailureCounts::default(),
            paces: Paces::default(),
            rank_facts,
            now: Duration::ZERO,
            generation: 1,
            regrouping: Some(Regrouping::default()),
            last_copy: snapshot.id,
            last_settled_copy: snapshot.id,
            verified: snapshot,
            divergences: 0,
            failed_order: None,
            planner_fault: None,
            is_recovering: false,
            is_state_large,
            is_held: false,
            ending: None,
            has_ended: false,
            actions: VecDeque::new(),
        };
        (0..ranks).for_each(|rank| coordinator.start(rank));
        coordinator
    }

    pub fn verified(&self) -> &Snapshot {
        &self.verified
    }

    pub fn committed_steps(&self) -> u64 {
        self.planner.committed.cursor.step
    }

    pub fn skipped_samples(&self) -> &SkippedSamples {
        &self.planner.skipped_samples
    }

    /// Whether a copy may still be read or written. Ask once the actions are all carried out.
    pub fn needs(&self, copy: StateId) -> bool {
        match copy {
            INITIAL_WEIGHTS => self.is_probing(),
            _ => copy == self.verified.id || copy > self.verified.id.max(self.last_settled_copy),
        }
    }

    fn is_probing(&self) -> bool {
        self.backlog.jobs.front().is_some_and(|pending| pending.is_probed)
    }

    pub fn on_report(&mut self, now: Duration, rank: usize, report: Report) {
        self.now = now;
        let Some(process) = self.rank_table.get(rank) else { return };
        process.health.hear(now);
        if !matches!(report, Report::Heartbeat { .. }) {
            process.health.note_progress(now);
        }
        match report {
            Report::Ready(rank_facts) => self.admit(rank, &rank_facts),
            Report::Heartbeat { phase, progress, waiting, memory } => {
                process.health.beat(now, phase, progress, waiting);
                if let Some(message) = process.growth.note(&memory) {
                    self.record(Notice::Warning { rank, message });
                }
            }
            Report::Joined if process.has_joined => {}
            Report::Joined => {
                process.has_joined = true;
                self.record(Notice::Joined { rank });
            }
            Report::Gathered { generation, number, passes } => {
                if let Some(share) = self.backlog.share(generation, number, rank) {
                    share.passes = Some(passes);
                }
            }
            Report::Done { generation, number, outcome } => {
                process.growth.has_stepped |= !outcome.totals.is_empty();
                if let Some(share) = self.backlog.share(generation, number, rank) {
                    share.outcome = Some(outcome);
                }
            }
            Report::Failed { generation, number, fault } if generation == self.generation => {
                self.on_failed_order(rank, number, fault);
            }
            Report::Halted { generation, joined, step, state_digest, awaited }
                if generation == self.generation =>
            {
                // A rank that missed its last join may hold a state that was rolled back.
                let (step, state_digest) =
                    if joined == process.generation { (step, state_digest) } else { (None, None) };
                process.answer = Some(Answer { step, state_digest, awaited });
            }
            Report::Failed { .. } | Report::Halted { .. } => {}
            Report::Handed { into, state_digest } => self.take_copy(rank, into, state_digest),
            Report::Broken(fault) => self.lose(rank, fault),
        }
    }

    /// `how` completes "the process …".
    pub fn on_exit(&mut self, now: Duration, rank: usize, how: &str) {
        self.now = now;
        self.lose(rank, Fault::new(FaultKind::RankExit, format_args!("the process {how}")));
    }

    /// Checks the deadlines. Call it once the reports that have arrived are all in.
    pub fn on_time(&mut self, now: Duration) {
        self.now = now;
        for rank in 0..self.rank_table.len() {
            let is_copying = self.regrouping.as_ref().map(|it| it.awaits_copy_from(rank));
            // While a failure waits to be handled, its rank is idle through no fault of its own.
            let owed = self.backlog.owed_by(rank).next();
            let is_held_up = self.failed_order.is_some() || self.is_probing();
            let has_orders = owed.is_some_and(|at| at == 0 || !is_held_up);
            let Some(process) = self.rank_table.get(rank) else { continue };
            let owes_work = process.is_member()
                && match is_copying {
                    Some(is_copying) => is_copying || process.answer.is_none(),
                    None => has_orders && process.withheld.is_none(),
                };
            let limits = &self.planner.schedule.limits;
            match process.health.check(now, process.is_ready, owes_work, limits) {
                Ok(()) => {}
                Err(fault) if process.is_ready => self.lose(rank, fault),
                Err(fault) => self.lose(rank, fault.noting(self.rank_table.readiness())),
            }
        }
    }

    /// Ends the run at the last step that any rank has taken, with a checkpoint.
    pub fn stop(&mut self) {
        self.end(Ending::Stopped);
    }

    /// Likewise, for a fault of the driver's own.
    pub fn abort(&mut self, fault: Fault) {
        self.give_up(fault, None);
    }

    /// As [`abort`](Self::abort), for a fault that may have got into the steps since the verified
    /// state.
    pub fn abort_and_roll_back(&mut self, fault: Fault) {
        self.give_up(fault, None);
        self.roll_back();
    }

    /// The next thing to do, or `None` until another input comes.
    pub fn poll(&mut self, control_plugins: &mut impl ControlPlugins) -> Option<Action> {
        while self.actions.is_empty() && !self.has_ended && self.advance(control_plugins) {}
        self.actions.pop_front()
    }

    /// Makes one move, if there is one. So events are recorded before another plugin, which may be
    /// slow, is called.
    fn advance(&mut self, control_plugins: &mut impl ControlPlugins) -> bool {
        // A run that is ending asks its plugins nothing more.
        let is_wanted = |job: &Job| {
            self.ending.is_none() || matches!(job.task, Task::Train { .. } | Task::Verify { .. })
        };
        if let Some(pending) =
            self.backlog.jobs.pop_front_if(|it| it.is_done() && !it.is_probed && is_wanted(&it.job))
        {
            self.commit(pending, control_plugins);
            return true;
        }
        if self.regrouping.is_some() {
            return self.regroup(control_plugins);
        }
        let first = self.backlog.jobs.front().map(|pending| pending.number);
        if self.backlog.jobs.front().is_some_and(|it| it.is_probed && it.is_done()) {
            self.judge_probe();
        } else if let Some(failed_order) = self.failed_order.take_if(|it| Some(it.number) == first)
        {
            self.handle_failure(failed_order);
        } else if let Some(fault) = self.planner_fault.take_if(|_| first.is_none()) {
            self.give_up(fault, None);
        } else if self.failed_order.is_none() && self.planner_fault.is_none() {
            return self.issue(control_plugins);
        } else {
            return false;
        }
        true
    }

    fn issue(&mut self, control_plugins: &mut impl ControlPlugins) -> bool {
        let jobs = &self.backlog.jobs;
        if jobs.len() >= ORDERS_AHEAD {
            return false;
        }
        let has_stepped = self.planner.cursor.step > self.verified.state_digest.step;
        if let Some(reasons) = self.saving.due(self.now, has_stepped) {
            let at = self.backlog.push(self.planner.verification(), reasons);
            self.assign(at);
            return true;
        }
        if self.planner.is_finished() {
            let is_idle = jobs.is_empty();
            if is_idle {
                self.end(Ending::Finished);
            }
            return is_idle;
        }
        match self.planner.next(jobs.is_empty(), control_plugins) {
            Ok(Some(job)) => {
                job.task.step().inspect(|&step| self.saving.on_issue(step, self.now));
                let at = self.backlog.push(job, Vec::new());
                self.assign(at);
            }
            Ok(None) if self.planner.events.is_empty() && !self.planner.is_finished() => {
                return false;
            }
            Ok(None) => self.record_planners_events(),
            Err(fault) if fault.kind == FaultKind::Cancelled => self.stop(),
            Err(fault) => self.planner_fault = Some(fault),
        }
        true
    }

    fn assign(&mut self, at: usize) {
        self.last_copy += 1;
        for (rank, order) in self.backlog.assign(at, &self.planner.skipped_samples, self.last_copy)
        {
            match self.rank_table.get(rank).and_then(|process| process.withheld.as_mut()) {
                Some(withheld) => withheld.push(order),
                None => self.send(rank, Command::Order(order)),
            }
        }
    }

    fn commit(&mut self, pending: Pending, control_plugins: &mut impl ControlPlugins) {
        let bits = |totals: &[f32]| totals.iter().map(|total| total.to_bits()).collect::<Vec<_>>();
        let digests = pending.outcomes().filter_map(|(rank, it)| Some((rank, it.state_digest?)));
        let digests = self.of_whole_state(digests.collect());
        let totals = pending.outcomes().map(|(rank, it)| (rank, bits(&it.totals)));
        if !(self.all_agree(totals.collect()) && self.all_agree(digests.clone())) {
            return;
        }
        if let Task::Verify { hand_over: Some(id) } = pending.job.task {
            let cost = pending.outcomes().map(|(_, outcome)| outcome.busy).max();
            self.saving.on_verified(self.now, cost.unwrap_or_default());
            if digests.first().is_some_and(|&(_, state_digest)| self.accept(id, state_digest)) {
                self.fill_newcomers();
                pending.reasons.into_iter().for_each(|reason| self.save(reason));
            }
            return;
        }
        if pending.job.task.step().is_some() {
            let shares = pending.shares.iter();
            let times =
                shares.filter_map(|it| Some((it.rank, it.outcome.as_ref()?.busy, it.samples)));
            if let Some((rank, message)) = self.paces.note(times) {
                self.record(Notice::Warning { rank, message });
            }
        }
        self.failure_counts.commit(pending.job.place);
        let retired = self.planner.retire(pending.into_done(), control_plugins);
        self.record_planners_events();
        match retired {
            Ok(()) if self.regrouping.is_none() => {
                self.note_recovery();
                self.admit_waiting();
            }
            Ok(()) => {}
            Err(fault) if fault.kind == FaultKind::Cancelled => self.stop(),
            Err(fault) => self.give_up(fault, None),
        }
    }

    fn note_recovery(&mut self) {
        if std::mem::take(&mut self.is_recovering) {
            self.record(Notice::Recovered);
        }
    }

    fn record_planners_events(&mut self) {
        while let Some(event) = self.planner.events.pop_front() {
            if let Notice::Evaluated { evaluation, .. } = &event {
                self.saving.on_evaluation(evaluation);
            }
            self.record(event);
        }
    }

    fn start(&mut self, rank: usize) {
        self.rank_table.start(rank, self.now);
        self.actions.push_back(Action::Start { rank });
    }

    fn save(&mut self, reason: CheckpointReason) {
        if self.saving.claim(&reason, self.verified.state_digest.step) {
            self.actions.push_back(Action::Save { snapshot: self.verified.clone().into(), reason });
        }
    }

    fn send(&mut self, rank: usize, command: Command) {
        self.actions.push_back(Action::Send { rank, command });
    }

    fn record(&mut self, event: Notice) {
        self.actions.push_back(Action::Record(event));
    }
}
