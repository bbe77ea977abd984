//! Deals the planner's jobs to ranks, and commits each when all have done it.

use std::collections::VecDeque;
use std::time::Duration;

use trainer_base::limits::ORDERS_AHEAD;
use trainer_base::{Fault, FaultKind, Limits};

use crate::health::Health;
use crate::planner::{Job, Planner};
use crate::{Advisers, Batching, Event, Order, Outcome, Report, Schedule, Task};

/// What the driver must do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send {
        rank: usize,
        order: Order,
    },
    Record(Event),
    /// End the run. No action follows.
    Fail(Fault),
}

struct Pending {
    number: u64,
    job: Job,
    outcomes: Vec<Option<Outcome>>,
}

/// Times are measured from the moment that the ranks were started.
pub struct Machine {
    planner: Planner,
    batching: Batching,
    limits: Limits,
    generation: u64,
    ranks: Vec<Health>,
    issued: u64,
    pending: VecDeque<Pending>,
    actions: VecDeque<Action>,
    /// The fault that will end the run, and the number of the order that it struck. Earlier orders
    /// still commit, so where the run ends does not depend on which report came first.
    doom: Option<(u64, Fault)>,
    failed: bool,
}

impl Machine {
    pub fn new(schedule: Schedule, ranks: usize) -> Self {
        Self {
            batching: schedule.batching,
            limits: schedule.limits,
            planner: Planner::new(schedule),
            generation: 1,
            ranks: vec![Health::new(); ranks],
            issued: 0,
            pending: VecDeque::new(),
            actions: VecDeque::new(),
            doom: None,
            failed: false,
        }
    }

    pub fn on_report(&mut self, now: Duration, rank: usize, report: Report) {
        let health = &mut self.ranks[rank];
        health.hear(now);
        match report {
            Report::Ready => health.ready = true,
            Report::Heartbeat { phase, progress } => health.beat(now, phase, progress),
            Report::Done { generation, number, outcome } => {
                health.note_progress(now);
                let is_current = generation == self.generation;
                if let Some(pending) =
                    self.pending.iter_mut().find(|p| is_current && p.number == number)
                {
                    pending.outcomes[rank] = Some(outcome);
                }
            }
            Report::Failed(fault) => self.blame(rank, fault),
        }
    }

    /// `how` completes "the process …".
    pub fn on_exit(&mut self, rank: usize, how: &str) {
        let message = format!("the process {how}; it was {}", self.ranks[rank].doing());
        self.blame(rank, Fault::new(FaultKind::RankExit, message));
    }

    /// Checks the deadlines. Call it once the reports that have arrived are all in.
    pub fn on_time(&mut self, now: Duration) {
        for rank in 0..self.ranks.len() {
            let has_orders = self.owed_by(rank).is_some();
            if let Err(fault) = self.ranks[rank].check(now, has_orders, &self.limits) {
                self.blame(rank, fault);
            }
        }
    }

    /// The next thing to do, or `None` until another input comes.
    pub fn poll(&mut self, advisers: &mut impl Advisers) -> Option<Action> {
        if self.actions.is_empty() && !self.failed {
            let advanced = self.advance(advisers);
            self.actions.extend(self.planner.events.drain(..).map(Action::Record));
            self.failed = advanced.is_err();
            self.actions.extend(advanced.err().map(Action::Fail));
        }
        self.actions.pop_front()
    }

    fn advance(&mut self, advisers: &mut impl Advisers) -> Result<(), Fault> {
        let is_done = |pending: &mut Pending| pending.outcomes.iter().all(Option::is_some);
        while let Some(Pending { job, outcomes, .. }) = self.pending.pop_front_if(is_done) {
            self.planner.retire(job, outcomes.into_iter().flatten().collect(), advisers)?;
            // What has happened is recorded before another plugin, which may be slow, is asked.
            if !self.planner.events.is_empty() {
                return Ok(());
            }
        }
        if let Some((struck, fault)) = &self.doom {
            let must_wait = self.pending.front().is_some_and(|pending| pending.number < *struck);
            return if must_wait { Ok(()) } else { Err(fault.clone()) };
        }
        while self.pending.len() < ORDERS_AHEAD && self.ranks.iter().all(|rank| rank.ready) {
            match self.planner.next(self.pending.is_empty(), advisers) {
                Ok(Some(job)) => self.send(job),
                Ok(None) => break,
                Err(fault) if self.pending.is_empty() || fault.kind == FaultKind::Cancelled => {
                    return Err(fault);
                }
                Err(fault) => {
                    self.doom = Some((self.issued + 1, fault));
                    break;
                }
            }
        }
        Ok(())
    }

    fn send(&mut self, job: Job) {
        self.issued += 1;
        let (generation, number, ranks) = (self.generation, self.issued, self.ranks.len());
        let parts = self.batching.deal(job.epoch, job.position, &job.indices, ranks);
        for (rank, work) in parts.into_iter().enumerate() {
            let task = match &job.task {
                Task::Export { .. } => Task::Export { hand_over: rank == 0 },
                task => task.clone(),
            };
            self.actions
                .push_back(Action::Send { rank, order: Order { generation, number, task, work } });
        }
        self.pending.push_back(Pending { number, job, outcomes: vec![None; ranks] });
    }

    /// The oldest job that a rank has not done.
    fn owed_by(&self, rank: usize) -> Option<&Pending> {
        self.pending.iter().find(|pending| pending.outcomes[rank].is_none())
    }

    fn blame(&mut self, rank: usize, fault: Fault) {
        let owed = self.owed_by(rank);
        let struck = owed.map_or(self.issued + 1, |pending| pending.number);
        let step = owed.and_then(|pending| match pending.job.task {
            Task::Train { step, .. } => Some(step),
            _ => None,
        });
        // Every rank sees the same reduced gradient, so the first to say so is not its cause.
        let fault = if fault.kind == FaultKind::NonFinite { fault } else { fault.on_rank(rank) };
        if self.doom.as_ref().is_none_or(|(earliest, _)| struck < *earliest) {
            self.doom = Some((struck, fault.at_step(step)));
        }
    }
}
