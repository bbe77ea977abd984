//! Deals the planner's jobs to ranks, and commits each when all have done it.
//!
//! Every disturbance has one cure: halt the generation, agree on a state, and deal the same jobs
//! again. [`verdicts`] decides what a fault means, and [`regroup`] applies the cure.

mod machines;
mod regroup;
mod verdicts;

use std::collections::VecDeque;
use std::time::Duration;

use trainer_base::limits::ORDERS_AHEAD;
use trainer_base::{Fault, FaultKind};

use self::regroup::Regrouping;
use crate::backlog::{Backlog, Pending};
use crate::planner::{Job, Planner};
use crate::roster::{Answer, Roster};
use crate::saving::Saving;
use crate::strikes::Strikes;
use crate::trends::Paces;
use crate::{
    Advisers, Command, Event, FIRST_WEIGHTS, Occasion, RankFacts, Report, SavePolicy, Schedule,
    SetAside, Snapshot, StateId, Task,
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
    Record(Event),
    Save {
        snapshot: Box<Snapshot>,
        occasion: Occasion,
    },
    /// No action follows. The run stands at [`Machine::verified`].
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
}

/// An order that a rank could not carry out.
struct Complaint {
    number: u64,
    rank: usize,
    fault: Fault,
}

/// Times are measured from its making.
pub struct Machine {
    planner: Planner,
    backlog: Backlog,
    roster: Roster,
    saving: Saving,
    strikes: Strikes,
    paces: Paces,
    rank_facts: RankFacts,
    now: Duration,
    generation: u64,
    /// `None` while a generation is at work.
    regrouping: Option<Regrouping>,
    /// The latest state that its holders agreed on: where a rollback goes.
    verified: Snapshot,
    last_copy: StateId,
    /// The last copy named before all ranks had halted. A later one may yet be written, even if
    /// its job was dropped.
    last_settled_copy: StateId,
    /// Rollbacks to the verified state because ranks differed.
    divergences: usize,
    /// These two wait for the jobs before them, so that what comes of a fault does not depend on
    /// which report came first.
    complaint: Option<Complaint>,
    planner_fault: Option<Fault>,
    is_recovering: bool,
    /// Too few machines are there for a generation to begin.
    is_held: bool,
    ending: Option<Ending>,
    has_ended: bool,
    actions: VecDeque<Action>,
}

impl Machine {
    pub fn new(Start { schedule, saves, ranks, rank_facts, snapshot }: Start) -> Self {
        let mut machine = Self {
            backlog: Backlog::new(schedule.batching, ranks),
            planner: Planner::new(schedule, snapshot.mark.clone()),
            roster: Roster::new(ranks),
            saving: Saving::new(saves),
            strikes: Strikes::default(),
            paces: Paces::default(),
            rank_facts,
            now: Duration::ZERO,
            generation: 1,
            regrouping: Some(Regrouping::default()),
            last_copy: snapshot.id,
            last_settled_copy: snapshot.id,
            verified: snapshot,
            divergences: 0,
            complaint: None,
            planner_fault: None,
            is_recovering: false,
            is_held: false,
            ending: None,
            has_ended: false,
            actions: VecDeque::new(),
        };
        (0..ranks).for_each(|rank| machine.start(rank));
        machine
    }

    pub fn verified(&self) -> &Snapshot {
        &self.verified
    }

    pub fn committed_steps(&self) -> u64 {
        self.planner.committed.cursor.step
    }

    pub fn set_aside(&self) -> &SetAside {
        &self.planner.set_aside
    }

    /// Whether a copy may still be read or written. Ask once the actions are all carried out.
    pub fn needs(&self, copy: StateId) -> bool {
        match copy {
            FIRST_WEIGHTS => self.is_probing(),
            _ => copy == self.verified.id || copy > self.verified.id.max(self.last_settled_copy),
        }
    }

    fn is_probing(&self) -> bool {
        self.backlog.jobs.front().is_some_and(|pending| pending.is_probed)
    }

    pub fn on_report(&mut self, now: Duration, rank: usize, report: Report) {
        self.now = now;
        let Some(process) = self.roster.get(rank) else { return };
        process.health.hear(now);
        if !matches!(report, Report::Heartbeat { .. }) {
            process.health.note_progress(now);
        }
        match report {
            Report::Ready(rank_facts) => self.admit(rank, &rank_facts),
            Report::Heartbeat { phase, progress, waiting, memory } => {
                process.health.beat(now, phase, progress, waiting);
                if let Some(message) = process.growth.note(&memory) {
                    self.record(Event::Warning { rank, message });
                }
            }
            Report::Joined if process.is_proven => {}
            Report::Joined => {
                process.is_proven = true;
                self.record(Event::Joined { rank });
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
                self.hear_complaint(rank, number, fault);
            }
            Report::Halted { generation, joined, standing, awaited }
                if generation == self.generation =>
            {
                // A rank that missed its last joining may hold a state that was rolled back.
                let standing = standing.filter(|_| joined == process.generation);
                process.answer = Some(Answer { standing, awaited });
            }
            Report::Failed { .. } | Report::Halted { .. } => {}
            Report::Handed { into, standing } => self.take_copy(into, standing),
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
        for rank in 0..self.roster.len() {
            let is_copying = self.regrouping.as_ref().map(|it| it.donor() == Some(rank));
            // While a complaint waits for its turn, its rank stands still through no fault of its own.
            let owed = self.backlog.owed_by(rank).next();
            let is_held_up = self.complaint.is_some() || self.is_probing();
            let has_orders = owed.is_some_and(|at| at == 0 || !is_held_up);
            let Some(process) = self.roster.get(rank) else { continue };
            let owes_work = process.is_ready
                && match is_copying {
                    Some(is_copying) => is_copying || process.answer.is_none(),
                    None => has_orders,
                };
            let limits = &self.planner.schedule.limits;
            match process.health.check(now, process.is_ready, owes_work, limits) {
                Ok(()) => {}
                Err(fault) if process.is_ready => self.lose(rank, fault),
                Err(fault) => self.lose(rank, fault.noting(self.roster.roll_call())),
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
    pub fn distrust(&mut self, fault: Fault) {
        self.give_up(fault, None);
        self.roll_back();
    }

    /// The next thing to do, or `None` until another input comes.
    pub fn poll(&mut self, advisers: &mut impl Advisers) -> Option<Action> {
        while self.actions.is_empty() && !self.has_ended && self.advance(advisers) {}
        self.actions.pop_front()
    }

    /// Makes one move, if there is one to make. So what has happened is recorded before another
    /// plugin, which may be slow, is asked.
    fn advance(&mut self, advisers: &mut impl Advisers) -> bool {
        // A run that is ending asks its plugins nothing more.
        let is_wanted = |job: &Job| {
            self.ending.is_none() || matches!(job.task, Task::Train { .. } | Task::Verify { .. })
        };
        if let Some(pending) =
            self.backlog.jobs.pop_front_if(|it| it.is_done() && !it.is_probed && is_wanted(&it.job))
        {
            self.commit(pending, advisers);
            return true;
        }
        if self.regrouping.is_some() {
            return self.regroup(advisers);
        }
        let first = self.backlog.jobs.front().map(|pending| pending.number);
        if self.backlog.jobs.front().is_some_and(|it| it.is_probed && it.is_done()) {
            self.judge_probe();
        } else if let Some(complaint) = self.complaint.take_if(|it| Some(it.number) == first) {
            self.judge(complaint);
        } else if let Some(fault) = self.planner_fault.take_if(|_| first.is_none()) {
            self.give_up(fault, None);
        } else if self.complaint.is_none() && self.planner_fault.is_none() {
            return self.issue(advisers);
        } else {
            return false;
        }
        true
    }

    fn issue(&mut self, advisers: &mut impl Advisers) -> bool {
        let jobs = &self.backlog.jobs;
        if jobs.len() >= ORDERS_AHEAD {
            return false;
        }
        let has_stepped = self.planner.cursor.step > self.verified.standing.step;
        if let Some(occasions) = self.saving.due(self.now, has_stepped) {
            let at = self.backlog.push(self.planner.verification(), occasions);
            self.deal(at);
            return true;
        }
        if self.planner.is_finished() {
            let is_idle = jobs.is_empty();
            if is_idle {
                self.end(Ending::Finished);
            }
            return is_idle;
        }
        match self.planner.next(jobs.is_empty(), advisers) {
            Ok(Some(job)) => {
                job.task.step().inspect(|&step| self.saving.on_issue(step, self.now));
                let at = self.backlog.push(job, Vec::new());
                self.deal(at);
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

    fn deal(&mut self, at: usize) {
        self.last_copy += 1;
        for (rank, order) in self.backlog.deal(at, &self.planner.set_aside, self.last_copy) {
            self.send(rank, Command::Order(order));
        }
    }

    fn commit(&mut self, pending: Pending, advisers: &mut impl Advisers) {
        let bits = |totals: &[f32]| totals.iter().map(|total| total.to_bits()).collect::<Vec<_>>();
        let results = pending.outcomes().map(|(rank, it)| (rank, (it.standing, bits(&it.totals))));
        if !self.all_agree(results.collect()) {
            return;
        }
        if let Task::Verify { hand_over: Some(id) } = pending.job.task {
            let cost = pending.outcomes().map(|(_, outcome)| outcome.busy).max();
            self.saving.on_verified(self.now, cost.unwrap_or_default());
            let standing = pending.outcomes().find_map(|(_, outcome)| outcome.standing);
            if standing.is_some_and(|standing| self.accept(id, standing)) {
                pending.occasions.into_iter().for_each(|occasion| self.save(occasion));
            }
            return;
        }
        if pending.job.task.step().is_some() {
            let shares = pending.shares.iter();
            let times =
                shares.filter_map(|it| Some((it.rank, it.outcome.as_ref()?.busy, it.samples)));
            if let Some((rank, message)) = self.paces.note(times) {
                self.record(Event::Warning { rank, message });
            }
        }
        self.strikes.commit(pending.job.place);
        let retired = self.planner.retire(pending.into_done(), advisers);
        self.record_planners_events();
        match retired {
            Ok(()) if self.regrouping.is_none() => self.note_recovery(),
            Ok(()) => {}
            Err(fault) if fault.kind == FaultKind::Cancelled => self.stop(),
            Err(fault) => self.give_up(fault, None),
        }
    }

    fn note_recovery(&mut self) {
        if std::mem::take(&mut self.is_recovering) {
            self.record(Event::Recovered);
        }
    }

    fn record_planners_events(&mut self) {
        while let Some(event) = self.planner.events.pop_front() {
            if let Event::Evaluated { evaluation, .. } = &event {
                self.saving.on_evaluation(evaluation);
            }
            self.record(event);
        }
    }

    fn start(&mut self, rank: usize) {
        self.roster.start(rank, self.now);
        self.actions.push_back(Action::Start { rank });
    }

    fn save(&mut self, occasion: Occasion) {
        if self.saving.claim(&occasion, self.verified.standing.step) {
            self.actions
                .push_back(Action::Save { snapshot: self.verified.clone().into(), occasion });
        }
    }

    fn send(&mut self, rank: usize, command: Command) {
        self.actions.push_back(Action::Send { rank, command });
    }

    fn record(&mut self, event: Event) {
        self.actions.push_back(Action::Record(event));
    }
}
