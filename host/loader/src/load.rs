//! What a loader is asked for.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::Fault;
use trainer_core::{Key, Revision};

/// A micro-batch to load.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    /// A sample's index, or a hole. A hole changes no other sample's position.
    pub places: Vec<Option<u64>>,
    /// With the position of the first place in its epoch, this keys every transform.
    pub epoch_key: Key,
    pub position: u64,
    pub revision: Option<Arc<Revision>>,
    /// The only tensors wanted, as the dataset gives them and with no transform.
    pub only: Option<Vec<String>>,
    /// How many of the last transforms are left to the device. A replay runs them all.
    #[serde(skip)]
    pub left_out: usize,
}

impl Load {
    pub fn indices(&self) -> Vec<u64> {
        self.places.iter().flatten().copied().collect()
    }

    /// The same, with holes for all its samples but the `nth`.
    #[must_use]
    pub fn alone(&self, nth: usize) -> Self {
        let mut alone = self.clone();
        let filled = alone.places.iter_mut().filter(|place| place.is_some()).enumerate();
        filled.filter(|&(other, _)| other != nth).for_each(|(_, place)| *place = None);
        alone
    }

    /// By position, not index: a sample drawn twice in an epoch is augmented in two ways.
    pub(crate) fn key(&self, step: usize, place: usize) -> Key {
        self.epoch_key.at(self.position + place as u64).at(step as u64)
    }

    /// Labels a fault with the index of the `nth` sample.
    pub(crate) fn at(&self, mut fault: Fault, nth: Option<usize>) -> Fault {
        fault.index = nth.and_then(|nth| self.places.iter().flatten().nth(nth).copied());
        fault
    }
}
