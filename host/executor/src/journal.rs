//! A stateful plugin, and the journal of calls that restores that state in a fresh instance.

use std::rc::Rc;
use std::sync::Arc;

use trainer_base::Fault;
use trainer_base::limits::Size;
use trainer_core::Observation;
use trainer_sandbox::{Metric, Note, Restartable, Sampler, Scheduler, with_retry};

use crate::replay_record::{Call, StatefulCall};

type Result<T> = std::result::Result<T, Fault>;

pub trait Stateful {
    fn restore_from(&mut self, saved: &[u8]) -> Result<()>;
    /// Makes the call, and drops the answer. One that is for another kind does nothing.
    fn redo(&mut self, ask: &StatefulCall) -> Result<()>;

    fn catch_up(&mut self, saved: Option<&[u8]>, asks: &[StatefulCall]) -> Result<()> {
        saved.map(|saved| self.restore_from(saved)).transpose()?;
        asks.iter().try_for_each(|ask| self.redo(ask))
    }
}

impl Stateful for Sampler {
    fn restore_from(&mut self, saved: &[u8]) -> Result<()> {
        self.restore(saved)
    }

    fn redo(&mut self, ask: &StatefulCall) -> Result<()> {
        match ask {
            StatefulCall::Save => self.save().map(drop),
            StatefulCall::Prepare(epoch) => self.prepare(*epoch).map(drop),
            StatefulCall::Page(epoch, first, count) => self.page(*epoch, *first, *count).map(drop),
            StatefulCall::ObserveSamples(seen) => self.observe(Observation::clone(seen)),
            _ => Ok(()),
        }
    }
}

impl Stateful for Scheduler {
    fn restore_from(&mut self, saved: &[u8]) -> Result<()> {
        self.restore(saved)
    }

    fn redo(&mut self, ask: &StatefulCall) -> Result<()> {
        match ask {
            StatefulCall::Save => self.save().map(drop),
            StatefulCall::Decide(progress) => self.decide(*progress).map(drop),
            StatefulCall::ObserveEvaluation(evaluation) => self.observe(evaluation.clone()),
            _ => Ok(()),
        }
    }
}

/// An accumulator is never saved: it lasts for one evaluation, whose records are journaled instead.
impl Stateful for Metric {
    fn restore_from(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn redo(&mut self, ask: &StatefulCall) -> Result<()> {
        match ask {
            StatefulCall::Fold(records) => self.fold(records),
            StatefulCall::Finish => self.finish().map(drop),
            _ => Ok(()),
        }
    }
}

pub struct Journaled<T> {
    /// Its table in the config.
    key: String,
    instance: Restartable<T>,
    on_retry: Rc<dyn Fn(Note)>,
    saved: Option<Arc<[u8]>>,
    /// The calls that have changed its state since, and their size.
    journal: Vec<StatefulCall>,
    bytes: usize,
    most: Size,
}

impl<T: Stateful> Journaled<T> {
    /// Past `most`, calls are no longer journaled, and so not retried.
    pub fn new(
        key: &str,
        instance: Restartable<T>,
        on_retry: Rc<dyn Fn(Note)>,
        most: Size,
    ) -> Self {
        Self {
            key: key.into(),
            instance,
            on_retry,
            saved: None,
            journal: Vec::new(),
            bytes: 0,
            most,
        }
    }

    /// `call` must be what `ask` describes.
    pub fn read<R>(&mut self, ask: &StatefulCall, call: impl Fn(&mut T) -> Result<R>) -> Result<R> {
        let Self { key, instance, on_retry, saved, journal, bytes, most } = self;
        if *bytes > most.bytes() {
            let why = format!("More than {most} would have to be replayed (limits.observed).");
            return instance.call(call).map_err(|fault| fault.noting(why));
        }
        with_retry(&**on_retry, || {
            let is_fresh = !instance.is_open();
            let reply = instance.call(|plugin| {
                if is_fresh {
                    plugin.catch_up(saved.as_deref(), journal)?;
                }
                call(plugin)
            });
            reply.map_err(|fault| {
                let asks = journal.iter().chain([ask]).cloned().collect();
                let step = if let StatefulCall::Decide(progress) = ask {
                    Some(progress.step + 1)
                } else {
                    None
                };
                Call::ControlPlugin { key: key.clone(), saved: saved.clone(), asks }
                    .attach_to(fault.at_step(step))
            })
        })
    }

    /// Likewise, for a call that changes the state.
    pub fn change<R>(
        &mut self,
        ask: StatefulCall,
        call: impl Fn(&mut T) -> Result<R>,
    ) -> Result<R> {
        let reply = self.read(&ask, call)?;
        self.bytes += ask.bytes();
        self.journal.extend((self.bytes <= self.most.bytes()).then_some(ask));
        Ok(reply)
    }

    pub fn state(&mut self, save: fn(&mut T) -> Result<Vec<u8>>) -> Result<Arc<[u8]>> {
        if let Some(saved) = self.saved.clone().filter(|_| self.bytes == 0) {
            return Ok(saved);
        }
        let saved: Arc<[u8]> = self.read(&StatefulCall::Save, save)?.into();
        self.begin_from(Some(saved.clone()));
        Ok(saved)
    }

    /// Whether saving costs less than the calls since have. So a large state is saved seldom.
    pub fn is_worth_saving(&self) -> bool {
        self.bytes >= self.saved.as_ref().map_or(0, |saved| saved.len())
    }

    /// Says that the instance's state is `saved`, or else that of a fresh one.
    pub fn begin_from(&mut self, saved: Option<Arc<[u8]>>) {
        (self.saved, self.bytes) = (saved, 0);
        self.journal.clear();
    }

    pub fn rewind(&mut self, saved: Option<Arc<[u8]>>) {
        self.instance.discard();
        self.begin_from(saved);
    }
}
