//! Every kind of plugin in one file. Each is sound, but for the one mistake that `flaw` names.

mod data;
mod network;
mod stateful;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::hint::black_box;

use trainer_sdk::prelude::*;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Flaw {
    #[default]
    None,
    Unopenable,
    /// Divides by `size` unchecked.
    Trusting,
    Crashes,
    /// The transform refuses the inputs that start with 36 to 39.
    Chokes,
    Spins,
    Hoards,
    /// Loses a few bytes a call.
    Leaks,
    /// Lists every call.
    Remembers,
    /// Its answer depends on the number of calls before it.
    Counts,
    /// Its answer depends on its place in the call.
    Neighbourly,
    Misdescribed,
    PeeksOtherwise,
    /// Gives something else after a sample whose name was not asked for, as in a stack.
    StacksOtherwise,
    /// Gives a sample something else in a micro-batch.
    TwoMinded,
    /// Its graph does something else than its calls.
    GraphDiffers,
    /// Says that its samples need padding, and so refuses a micro-batch. That is no mistake.
    Ragged,
    OutOfRange,
    Repeats,
    /// Leaves its state out of `save`.
    Forgets,
    /// `save` changes its state.
    SaveCounts,
    Unreached,
    /// Its variables depend on the size of the batch.
    Elastic,
    NotFinite,
    Negative,
    /// The learning rate is 0 after the first epoch.
    Fades,
    NoCount,
    HalfGradient,
    /// The gradient is 3% too large.
    NearGradient,
    NoGradient,
    /// The gradient is wrong only far from 0.
    FarGradient,
    /// The loss has a vast constant, which hides its gradient.
    Swamped,
    /// Keeps every sample that it has given.
    Caches,
    /// Cannot read what it saved.
    Unrestorable,
    /// Returns the mean, and a count of 1.
    Mean,
    /// As `Mean`, and says that it couples samples.
    Coupled,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Flawed {
    flaw: Flaw,
    size: Option<u64>,
    #[serde(skip)]
    groups: Vec<Group>,
    #[serde(skip)]
    calls: Cell<u64>,
    #[serde(skip)]
    has_unnamed: Cell<bool>,
    #[serde(skip)]
    history: RefCell<Vec<u64>>,
    #[serde(skip)]
    cache: RefCell<BTreeSet<u64>>,
}

impl Flawed {
    fn opened(self) -> Result<Self> {
        assert!(self.flaw != Flaw::Unopenable, "the door is stuck");
        if self.flaw == Flaw::Trusting {
            black_box(100 / self.size.unwrap_or(1));
        }
        Ok(self)
    }

    /// Makes the mistakes that any kind can. Gives what a sound plugin has as 0.
    fn call(&self) -> f32 {
        let calls = self.calls.replace(self.calls.get() + 1);
        match self.flaw {
            Flaw::Crashes => panic!("the floor gave way"),
            Flaw::Spins => loop {
                black_box(());
            },
            Flaw::Hoards => loop {
                black_box(vec![1u8; 1 << 20].leak());
            },
            Flaw::Leaks => _ = black_box(vec![1u8; 200].leak()),
            Flaw::Remembers => self.history.borrow_mut().extend([calls; 20]),
            Flaw::Counts => return calls as f32,
            _ => {}
        }
        0.0
    }
}

dataset!(Flawed);
transform!(Flawed);
sampler!(Flawed);
model!(Flawed);
sandbox_loss!(Flawed);
metric!(Flawed);
scheduler!(Flawed);
