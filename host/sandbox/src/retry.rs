//! Retries a failed call in a fresh instance, and finds the sample that it fails on.

use serde::{Deserialize, Serialize};
use trainer_base::limits::TRIES;
use trainer_base::{Fault, FaultKind};

type Result<T> = std::result::Result<T, Fault>;

/// A report of a fault that is retried where it happened.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Note {
    /// The call is about to be retried.
    Failed(Fault),
    /// The second try of that call has succeeded.
    Recovered(Fault),
}

impl Note {
    #[must_use]
    pub fn map(self, change: impl FnOnce(Fault) -> Fault) -> Self {
        match self {
            Self::Failed(fault) => Self::Failed(change(fault)),
            Self::Recovered(fault) => Self::Recovered(change(fault)),
        }
    }
}

/// An instance that is thrown away when a call fails, and opened afresh for the next.
pub struct Restartable<T> {
    open: Box<dyn Fn() -> Result<T>>,
    instance: Option<T>,
}

impl<T> Restartable<T> {
    pub fn new(first: Option<T>, open: impl Fn() -> Result<T> + 'static) -> Self {
        Self { open: Box::new(open), instance: first }
    }

    pub fn is_open(&self) -> bool {
        self.instance.is_some()
    }

    pub fn discard(&mut self) {
        self.instance = None;
    }

    pub fn call<R>(&mut self, call: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let opened = self.instance.take().map_or_else(&self.open, Ok);
        let mut instance = opened.map_err(Fault::in_opening)?;
        let reply = call(&mut instance)?;
        self.instance = Some(instance);
        Ok(reply)
    }
}

pub fn with_retry<R>(on_retry: impl Fn(Note), mut attempt: impl FnMut() -> Result<R>) -> Result<R> {
    retry_by_sample(&[], on_retry, |_| attempt())
}

/// Makes a call for the samples `indices`: `attempt(None)` is for all, and `attempt(Some(place))`
/// for one alone. If it fails twice and one sample is the cause, the fault says so.
pub fn retry_by_sample<R>(
    indices: &[u64],
    on_retry: impl Fn(Note),
    mut attempt: impl FnMut(Option<usize>) -> Result<R>,
) -> Result<R> {
    let first = match attempt(None) {
        Err(fault) if fault.kind != FaultKind::Cancelled => fault,
        other => return other,
    };
    on_retry(Note::Failed(first.clone()));
    // The sample that was being worked on goes first, so that one which hangs costs two deadlines
    // and not three.
    if let Some(place) = indices.iter().position(|&index| Some(index) == first.index)
        && let Err(fault) = attempt(Some(place))
        && fault.may_be_the_inputs()
        && fault.index.is_some()
    {
        return Err(pinned(fault, indices[place]));
    }
    match attempt(None) {
        Ok(reply) => {
            on_retry(Note::Recovered(first));
            Ok(reply)
        }
        Err(second) => {
            let found = second.may_be_the_inputs().then(|| find_bad_sample(indices, attempt));
            Err(found
                .flatten()
                .unwrap_or_else(|| second.noting("It failed again in a fresh instance.")))
        }
    }
}

/// One by one, since halving would wait out a deadline at every level.
fn find_bad_sample<R>(
    indices: &[u64],
    mut attempt: impl FnMut(Option<usize>) -> Result<R>,
) -> Option<Fault> {
    // A plugin that fails on every lone sample is itself at fault.
    let (mut found, mut any_passes, mut timeouts) = (None, indices.len() == 1, 0);
    for (place, &index) in indices.iter().enumerate() {
        match attempt(Some(place)) {
            Ok(_) => any_passes = true,
            Err(fault) if !fault.may_be_the_inputs() => return Some(fault),
            Err(fault) if fault.index.is_some() => return Some(pinned(fault, index)),
            Err(fault) => {
                timeouts += usize::from(fault.kind == FaultKind::PluginTimeout);
                found.get_or_insert_with(|| pinned(fault, index));
            }
        }
        if any_passes && found.is_some() || timeouts == TRIES {
            break;
        }
    }
    found.filter(|_| any_passes)
}

fn pinned(mut fault: Fault, index: u64) -> Fault {
    (fault.index, fault.sample_is_bad) = (Some(index), true);
    fault
}
