//! Every kind of plugin in one file. Each does the least that trains, until the sample index, step
//! or call that its `at` names; there it does what `does` says.

mod data;
mod network;
mod stateful;

use std::cell::Cell;
use std::hint::black_box;

use trainer_sdk::prelude::*;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Act {
    #[default]
    Nothing,
    Refuse,
    Panic,
    Spin,
    /// Spins, and reports progress all the while.
    Stall,
    Hoard,
    /// Loses some memory, and goes on.
    Leak,
    Recurse,
    Shout,
    Chatter,
    /// Returns something that the contract forbids, as do the next three.
    Lie,
    Repeat,
    Mistype,
    Negate,
    /// Returns a NaN.
    Spoil,
}

/// The method that misbehaves.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Method {
    /// The one that each kind is there for.
    #[default]
    Main,
    Prepare,
    Observe,
    Save,
    Fold,
    Finish,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Unruly {
    does: Act,
    during: Method,
    at: u64,
    /// Acts at this many numbers, from `at` on.
    span: Option<u64>,
    /// Acts again with this period.
    every: Option<u64>,
    /// In place of `at`: acts in this call of each instance, so a fresh one gets past it.
    nth: Option<u64>,
    path: Option<String>,
    /// Behaves once `path` holds a file of this name: a cure that leaves the config as it is.
    until: Option<String>,
    /// A file that the dataset reads at `at`.
    peek: Option<String>,
    /// The dataset's.
    length: Option<u64>,
    /// The dataset's two, in the order of their numbers. The odd samples' comes first if it is `odd` or `1`.
    classes: Option<Vec<String>>,
    /// Each instance of the dataset takes its length from the file `path`.
    counted: bool,
    /// The dataset keeps an entry a sample in its index.
    indexed: bool,
    /// The transform adds noise.
    jitters: bool,
    /// The model has a frozen parameter and an unused one too.
    spares: bool,
    /// The sampler or scheduler goes by all that it has seen.
    adapts: bool,
    /// And saves none of it.
    forgets: bool,
    /// The dataset's attribute of that name, for `target`.
    class_order: Option<String>,
    /// The sampler or loss logs the inputs of each training micro-batch.
    tells: bool,
    /// The scheduler's.
    rate: Option<f64>,
    #[serde(skip)]
    calls: Cell<u64>,
    #[serde(skip)]
    memory: stateful::Memory,
}

fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box(recurse(depth + 1)) + 1 }
}

impl Unruly {
    fn is_at(&self, now: u64) -> bool {
        let now = self.every.map_or(now, |period| now % period);
        now.checked_sub(self.at).is_some_and(|past| past < self.span.unwrap_or(1))
    }

    fn is_cured(&self) -> Result<bool> {
        let (Some(folder), Some(cure)) = (&self.path, &self.until) else { return Ok(false) };
        Ok(files::entries(folder)?.contains(cure))
    }

    fn is_due(&self, method: Method, numbers: &[u64]) -> Result<bool> {
        if method != self.during {
            return Ok(false);
        }
        self.calls.set(self.calls.get() + 1);
        let is_due = match self.nth {
            Some(nth) => nth == self.calls.get(),
            None => numbers.iter().any(|&now| self.is_at(now)),
        };
        Ok(is_due && !self.is_cured()?)
    }

    /// Misbehaves if it is time to; the lies are left to the caller.
    fn act(&self, method: Method, numbers: &[u64]) -> Result<Act> {
        let mut hoard = Vec::new();
        match if self.is_due(method, numbers)? { self.does } else { Act::Nothing } {
            Act::Refuse => bail!("no, thank you"),
            Act::Panic => panic!("the sky is falling"),
            Act::Spin => loop {
                black_box(());
            },
            Act::Stall => self.stall()?,
            Act::Hoard => loop {
                hoard.push(black_box(vec![1u8; 1 << 20]));
            },
            Act::Leak => _ = black_box(vec![1u8; 8 << 20].leak()),
            Act::Recurse => bail!("came back from {} deep", recurse(0)),
            Act::Shout => host::warn("\u{1b}[2Jloud\nerror: forged"),
            Act::Chatter => {
                host::info("long".repeat(1 << 20));
                (0..100_000).for_each(|_| host::info("chatter"));
            }
            other => return Ok(other),
        }
        Ok(Act::Nothing)
    }

    fn stall(&self) -> Result<()> {
        if let Some(cure) = &self.until {
            host::info(format!("stalling until {cure}"));
        }
        while !self.is_cured()? {
            // Keeps the time in the guest, since a file call is watched by another deadline.
            (0..100_000).for_each(|_| host::progress());
        }
        Ok(())
    }

    fn tell(&self, input: &Tensor) -> Result<()> {
        if self.tells {
            host::info(format!("saw {:?}", input.values::<f32>()?));
        }
        Ok(())
    }
}

dataset!(Unruly);
transform!(Unruly);
sampler!(Unruly);
model!(Unruly);
sandbox_loss!(Unruly);
metric!(Unruly);
scheduler!(Unruly);
