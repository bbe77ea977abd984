//! An epoch's order, read from the sampler a page at a time and checked before use.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use trainer_base::Fault;
use trainer_base::limits::SAMPLER_PAGE;
use trainer_core::{Epoch, EpochPlan};

use crate::{ControlPlugin, ControlPlugins};

/// An epoch that is resumed within this many samples of its start has its earlier indices asked for
/// again, so that a repeat of one is still caught.
const RECHECKED: u64 = 1 << 22;

pub(crate) struct EpochOrder {
    pub epoch: Epoch,
    pub plan: Arc<EpochPlan>,
    /// Samples handed out so far.
    pub position: u64,
    /// Where the next page starts.
    paged: u64,
    ahead: VecDeque<u64>,
    /// One bit per index, in words allocated on first use, so that a vast dataset costs nothing up
    /// front.
    seen: HashMap<u64, u64>,
}

impl EpochOrder {
    pub fn new(epoch: Epoch, plan: Arc<EpochPlan>, position: u64) -> Self {
        let page_start = position - position % SAMPLER_PAGE as u64;
        let paged = if plan.distinct && position <= RECHECKED { 0 } else { page_start };
        Self { epoch, plan, position, paged, ahead: VecDeque::new(), seen: HashMap::new() }
    }

    pub fn left(&self) -> u64 {
        self.plan.length - self.position
    }

    pub fn take(
        &mut self,
        most: usize,
        control_plugins: &mut impl ControlPlugins,
    ) -> Result<Vec<u64>, Fault> {
        let count = self.left().min(most as u64) as usize;
        while self.ahead.len() < count {
            let first = self.paged;
            let size = (self.plan.length - first).min(SAMPLER_PAGE as u64) as usize;
            let page = control_plugins.page(self.epoch, first, size)?;
            check_range(&page, self.epoch.dataset_length, control_plugins)?;
            if let Some(index) =
                page.iter().find(|&&index| self.plan.distinct && self.repeats(index))
            {
                let how =
                    format!("it promised distinct indices, and gave {index} twice in one epoch");
                return Err(control_plugins.blame(ControlPlugin::Sampler, how));
            }
            self.paged += size as u64;
            self.ahead.extend(page.into_iter().skip(self.position.saturating_sub(first) as usize));
        }
        self.position += count as u64;
        Ok(self.ahead.drain(..count).collect())
    }

    fn repeats(&mut self, index: u64) -> bool {
        let (word, bit) = (self.seen.entry(index / 64).or_default(), 1 << (index % 64));
        std::mem::replace(word, *word | bit) & bit != 0
    }
}

pub(crate) fn check_range(
    indices: &[u64],
    length: u64,
    control_plugins: &impl ControlPlugins,
) -> Result<(), Fault> {
    let Some(index) = indices.iter().find(|&&index| index >= length) else { return Ok(()) };
    let how = format!("it gave index {index}, and the dataset has {length} samples");
    Err(control_plugins.blame(ControlPlugin::Sampler, how))
}
