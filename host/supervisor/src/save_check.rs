//! Checks that a sampler's or scheduler's `save` is complete. Other instances are restored from it,
//! as on a resume, and must give the same answers.

use std::collections::VecDeque;
use std::fmt::{Debug, Display};
use std::rc::Rc;
use std::sync::Arc;

use trainer_base::Fault;
use trainer_executor::{Journaled, Stateful, StatefulCall};
use trainer_sandbox::{Binding, Kind, Note, Restartable};

type Result<T> = std::result::Result<T, Fault>;
type Opener<T> = Rc<dyn Fn(&Binding) -> Result<T>>;

/// Lost state may show only after the next instance is restored, so two overlap.
const RESTORED: usize = 2;
/// A new one comes after a quarter of the steps so far, or this many, if the state has changed.
const LONGEST_GAP: u64 = 64;
/// Of the calls that change nothing, this many are compared after each that does.
const READS_COMPARED: usize = 2;

pub struct SaveChecked<T> {
    pub own: Journaled<T>,
    restored: VecDeque<Journaled<T>>,
    open: Opener<T>,
    binding: Binding,
    kind: Kind,
    /// The step of the latest restore, and whether the state has changed since.
    restored_at: u64,
    has_changed: bool,
    reads: usize,
}

impl<T: Stateful + 'static> SaveChecked<T> {
    pub fn new(
        (binding, kind): (Binding, Kind),
        on_retry: Rc<dyn Fn(Note)>,
        open: impl Fn(&Binding) -> Result<T> + 'static,
    ) -> Self {
        let open: Opener<T> = Rc::new(open);
        let (own, restored) = (journaled(&open, binding.clone(), kind, on_retry), VecDeque::new());
        Self { own, restored, open, binding, kind, restored_at: 0, has_changed: false, reads: 0 }
    }

    pub fn broke_contract(&self, how: impl Display) -> Fault {
        self.binding.broke_contract(self.kind, how)
    }

    pub fn read<R: PartialEq + Debug>(
        &mut self,
        ask: &StatefulCall,
        call: impl Fn(&mut T) -> Result<R>,
    ) -> Result<R> {
        let reply = self.own.read(ask, &call)?;
        self.reads += 1;
        if self.reads <= READS_COMPARED {
            self.compare(&reply, |other| other.read(ask, &call))?;
        }
        Ok(reply)
    }

    pub fn change<R: PartialEq + Debug>(
        &mut self,
        ask: StatefulCall,
        call: impl Fn(&mut T) -> Result<R>,
    ) -> Result<R> {
        let reply = self.own.change(ask.clone(), &call)?;
        (self.has_changed, self.reads) = (true, 0);
        self.compare(&reply, |other| other.change(ask.clone(), &call)).map(|()| reply)
    }

    /// Its state, at a point that a checkpoint may hold. `step` counts this attempt's.
    pub fn state(&mut self, save: fn(&mut T) -> Result<Vec<u8>>, step: u64) -> Result<Arc<[u8]>> {
        let saved = self.save(save)?;
        if self.has_changed && step >= self.restored_at + LONGEST_GAP.min(step / 4) {
            let mut other =
                journaled(&self.open, self.binding.clone().muted(), self.kind, Rc::new(drop));
            other.begin_from(Some(saved.clone()));
            self.restored.truncate(RESTORED - 1);
            self.restored.push_front(other);
            (self.restored_at, self.has_changed) = (step, false);
        }
        Ok(saved)
    }

    pub fn rewind(&mut self, saved: Arc<[u8]>) {
        self.own.rewind(Some(saved));
        self.restored.clear();
    }

    /// Saves it, which shortens the journal that a fresh instance has to replay.
    pub fn save(&mut self, save: fn(&mut T) -> Result<Vec<u8>>) -> Result<Arc<[u8]>> {
        let saved = self.own.state(save)?;
        self.restored.iter_mut().for_each(|other| other.begin_from(Some(saved.clone())));
        Ok(saved)
    }

    fn compare<R: PartialEq + Debug>(
        &mut self,
        reply: &R,
        ask: impl FnMut(&mut Journaled<T>) -> Result<R>,
    ) -> Result<()> {
        // NaN is not equal to itself.
        let is_same = |other: &R| other == reply || format!("{other:?}") == format!("{reply:?}");
        let mut replies = self.restored.iter_mut().map(ask);
        let failure = match replies.find(|it| !it.as_ref().is_ok_and(is_same)) {
            None => return Ok(()),
            Some(Err(fault)) if !fault.is_the_plugins() => {
                return Err(fault);
            }
            Some(other) => other.err(),
        };
        let does = if failure.is_some() {
            "fails where the original does not"
        } else {
            "gives different answers"
        };
        let mut fault = self.broke_contract(format_args!(
            "`save` leaves out some of its state, since an instance restored from it {does}"
        ));
        fault.notes.extend(failure.map(|it| it.message.clone()));
        Err(fault.noting(
            "A resume would give different results. `trainer plugin check` shows the call.",
        ))
    }
}

fn journaled<T: Stateful + 'static>(
    open: &Opener<T>,
    binding: Binding,
    kind: Kind,
    on_retry: Rc<dyn Fn(Note)>,
) -> Journaled<T> {
    let (open, most) = (open.clone(), binding.limits().observed);
    Journaled::new(
        &kind.to_string(),
        Restartable::new(None, move || open(&binding)),
        on_retry,
        most,
    )
}
