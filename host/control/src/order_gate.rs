//! A rank's side of the protocol: which orders it may carry out.

use crate::{Membership, Order, Task};

#[derive(Clone, Debug, Default)]
pub struct OrderGate {
    /// The generation that it last joined.
    pub joined: Option<u64>,
    /// The steps that its state has been through. `None` while it has no complete state.
    pub step: Option<u64>,
    /// `None` after a failure or a halt.
    next: Option<u64>,
}

impl OrderGate {
    /// Call it once the state that the membership names is in place.
    pub fn join(&mut self, membership: &Membership) {
        self.step = membership.restore.map(|(_, state_digest)| state_digest.step).or(self.step);
        (self.joined, self.next) = (Some(membership.generation), Some(0));
    }

    /// An order of another generation, or one that follows a gap, would put the state out of step.
    pub fn admits(&self, order: &Order) -> bool {
        (self.joined, self.next) == (Some(order.generation), Some(order.number))
    }

    pub fn complete(&mut self, order: &Order) {
        self.step = match order.task {
            Task::Restore { state_digest, .. } => Some(state_digest.step),
            _ => order.task.step().or(self.step),
        };
        self.next = (!matches!(order.task, Task::Probe { .. })).then_some(order.number + 1);
    }

    /// Admits nothing more of this generation.
    pub fn pause(&mut self) {
        self.next = None;
    }
}
