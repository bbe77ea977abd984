//! Counts the messages between the coordinator and its ranks, and the coordinator's time.

use std::collections::BTreeMap;
use std::time::Duration;

use trainer_control::*;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    OnReport,
    OnTime,
    Poll,
}

/// Commands of one kind, and the reports that answer them.
#[derive(Clone, Copy, Default)]
pub struct Round {
    pub sent: usize,
    pub answered: usize,
    /// Of the commands.
    pub bytes: usize,
}

/// The halt that led to a generation, and all that was said in it.
#[derive(Default)]
pub struct Generation {
    pub halt: Round,
    pub hand_over: Round,
    pub join: Round,
    /// Joins that took a copy of the state.
    pub restores: usize,
    /// By number, each with its step if it is one.
    pub orders: BTreeMap<u64, (Option<u64>, Round)>,
}

#[derive(Default)]
pub struct Meter {
    pub generations: BTreeMap<u64, Generation>,
    /// The calls since the first join, and their time.
    pub calls: BTreeMap<Call, (u32, Duration)>,
    last_halted: u64,
    last_joined: u64,
}

impl Meter {
    pub fn count_command(&mut self, command: &Command) {
        let round = match command {
            &Command::Halt { generation, .. } => {
                self.last_halted = generation;
                &mut self.generation(generation).halt
            }
            Command::HandOver { .. } => &mut self.generation(self.last_halted).hand_over,
            Command::Join(Membership { generation, restore, .. }) => {
                self.last_joined = *generation;
                let generation = self.generation(*generation);
                generation.restores += usize::from(restore.is_some());
                &mut generation.join
            }
            Command::Order(Order { generation, number, task, .. }) => {
                self.generation(*generation).restores +=
                    usize::from(matches!(task, Task::Restore { .. }));
                let orders = &mut self.generation(*generation).orders;
                &mut orders.entry(*number).or_insert((task.step(), Round::default())).1
            }
        };
        round.sent += 1;
        round.bytes += postcard::to_stdvec(command).unwrap().len();
    }

    pub fn count_report(&mut self, report: &Report) {
        let round = match *report {
            Report::Halted { generation, .. } => &mut self.generation(generation).halt,
            Report::Handed { .. } => &mut self.generation(self.last_halted).hand_over,
            Report::Joined | Report::Failed { number: None, .. } => {
                &mut self.generation(self.last_joined).join
            }
            Report::Gathered { generation, number, .. }
            | Report::Done { generation, number, .. }
            | Report::Failed { generation, number: Some(number), .. } => {
                &mut self.generation(generation).orders.get_mut(&number).unwrap().1
            }
            Report::Ready(_) | Report::Heartbeat { .. } | Report::Broken(_) => return,
        };
        round.answered += 1;
    }

    pub fn count_time(&mut self, call: Call, time: Duration) {
        if self.last_joined > 0 {
            let (calls, total) = self.calls.entry(call).or_default();
            (*calls, *total) = (*calls + 1, *total + time);
        }
    }

    fn generation(&mut self, number: u64) -> &mut Generation {
        self.generations.entry(number).or_default()
    }
}
