//! The orders that a rank may be loading for. Its loaders run steps ahead, so what kills it need
//! not be in its current batch.

use std::collections::VecDeque;
use std::sync::Arc;

use trainer_base::limits::ORDERS_AHEAD;
use trainer_control::{Command, Order, Task};
use trainer_core::{Key, Revision};
use trainer_executor::load_for;
use trainer_loader::Load;

use crate::sample_names::SampleId;

#[derive(Default)]
pub struct SentOrders {
    revision: Option<Arc<Revision>>,
    orders: VecDeque<(Order, Option<Arc<Revision>>)>,
}

impl SentOrders {
    pub fn note(&mut self, command: Command) {
        match command {
            Command::Halt { .. } | Command::HandOver { .. } => {}
            Command::Join(membership) => self.revision = membership.revision,
            Command::Order(order) => {
                if let Task::Revise(revised) = &order.task {
                    self.revision = Some(revised.clone());
                }
                // A loader may still be on a sample of the generation before.
                self.orders.truncate(2 * ORDERS_AHEAD - 1);
                self.orders.push_front((order, self.revision.clone()));
            }
        }
    }

    /// The latest micro-batch with that sample, and its dataset's number.
    pub fn load_with(&self, key: Key, (set, index): SampleId) -> Option<(usize, Load)> {
        let mut orders = self.orders.iter().filter(|(order, _)| order.task.set() == set);
        orders.find_map(|(order, revision)| {
            let mut micro_batches = order.work.micro_batches.iter();
            let micro = micro_batches.find(|micro| micro.places.contains(&Some(index)))?;
            Some((set, load_for(key, order, micro, revision.as_ref())))
        })
    }
}
