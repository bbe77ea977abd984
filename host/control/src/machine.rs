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
            advanced.unwrap_or_else(|fault| self.fail(fault));
        }
        self.actions.pop_front()
    }

    fn advance(&mut self, advisers: &mut impl Advisers) -> Result<(), Fault> {
        let is_done = |pending: &mut Pending| pending.outcomes.iter().all(Option::is_some);
        while let Some(Pending { job, outcomes, .. }) = self.pending.pop_front_if(is_done) {
            self.planner.retire(job, outcomes.into_iter().flatten().collect(), advisers)?;
        }
        while self.pending.len() < ORDERS_AHEAD && self.ranks.iter().all(|rank| rank.ready) {
            let Some(job) = self.planner.next(self.pending.is_empty(), advisers)? else { break };
            self.send(job);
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
    fn owed_by(&self, rank: usize) -> Option<&Job> {
        self.pending.iter().find(|pending| pending.outcomes[rank].is_none()).map(|p| &p.job)
    }

    fn blame(&mut self, rank: usize, fault: Fault) {
        let step = self.owed_by(rank).and_then(|job| match job.task {
            Task::Train { step, .. } => Some(step),
            _ => None,
        });
        // Every rank sees the same reduced gradient, so the first to say so is not its cause.
        let fault = if fault.kind == FaultKind::NonFinite { fault } else { fault.on_rank(rank) };
        self.fail(fault.at_step(step));
    }

    fn fail(&mut self, fault: Fault) {
        if !std::mem::replace(&mut self.failed, true) {
            self.actions.push_back(Action::Fail(fault));
        }
    }
}
