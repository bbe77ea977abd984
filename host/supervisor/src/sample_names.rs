//! Finds the names of samples for reports. A name is asked for just when its dataset is in trouble,
//! so the asking is left to a thread that the run can do without.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use trainer_base::watch;
use trainer_base::watch::{Cancel, Poll, Wait, lock};
use trainer_control::TRAINING_SET;
use trainer_core::Revision;
use trainer_loader::{Pipeline, Source};
use trainer_sandbox::Renewable;

const REMEMBERED: usize = 4096;

/// A dataset's number, and an index.
pub type SampleId = (usize, u64);

type Question = (SampleId, Option<Arc<Revision>>);

#[derive(Default)]
struct Register {
    revision: Option<Arc<Revision>>,
    /// `None` while it is asked for; then the name, unless the plugin failed to give one.
    names: HashMap<SampleId, Option<Option<String>>>,
    busy_since: Option<Instant>,
}

pub struct Namer {
    register: Mutex<Register>,
    answered: Condvar,
    questions: Sender<Question>,
}

impl Namer {
    pub fn start(sources: Vec<Source>) -> io::Result<Arc<Self>> {
        let ((questions, asked), (register, answered)) = (mpsc::channel(), Default::default());
        let namer = Arc::new(Self { register, answered, questions });
        let this = namer.clone();
        thread::Builder::new().name("names".into()).spawn(move || this.serve(sources, asked))?;
        Ok(namer)
    }

    /// Says which revision of the training set indices now refer to.
    pub fn follow(&self, revision: Option<Arc<Revision>>) {
        let mut register = lock(&self.register);
        register.revision = revision;
        register.names.clear();
    }

    pub fn known(&self, id: SampleId) -> Option<String> {
        lock(&self.register).names.get(&id)?.clone()?
    }

    /// The name if it is known by now. If not, it may be later.
    pub fn ask(&self, id: SampleId) -> Option<String> {
        self.look_up(&mut lock(&self.register), id).flatten()
    }

    /// Waits for the name, unless the plugin has been in one call for longer than `patience`.
    pub fn name(&self, id: SampleId, patience: Duration) -> Option<String> {
        let wait = Wait { name: "a sample's name", limit: None, cancel: &Cancel::default() };
        let name = wait.until(|slice| {
            let mut register = lock(&self.register);
            let is_stuck = register.busy_since.is_some_and(|since| since.elapsed() > patience);
            match self.look_up(&mut register, id) {
                Some(name) => return Poll::Ready(name),
                None if is_stuck || watch::stop_signal().is_some() => return Poll::Ready(None),
                None => drop(
                    self.answered
                        .wait_timeout(register, slice)
                        .unwrap_or_else(PoisonError::into_inner),
                ),
            }
            Poll::Pending
        });
        name.ok().flatten()
    }

    fn look_up(&self, register: &mut Register, id: SampleId) -> Option<Option<String>> {
        if let Some(answer) = register.names.get(&id) {
            return answer.clone();
        }
        if register.names.len() >= REMEMBERED {
            register.names.retain(|_, answer| answer.is_none());
        }
        if register.names.len() >= REMEMBERED
            || self.questions.send((id, register.revision.clone())).is_err()
        {
            return Some(None);
        }
        register.names.insert(id, None);
        None
    }

    fn serve(&self, sources: Vec<Source>, questions: Receiver<Question>) {
        watch::make_thread_expendable();
        let open = |source: Source| Renewable::new(None, move || Pipeline::of_dataset(&source));
        let mut datasets: Vec<_> = sources.into_iter().map(open).collect();
        for ((set, index), revision) in questions {
            lock(&self.register).busy_since = Some(Instant::now());
            let own = revision.as_ref().filter(|_| set == TRAINING_SET);
            let name = datasets.get_mut(set).and_then(|it| it.call(|it| it.name(index, own)).ok());
            let mut register = lock(&self.register);
            register.busy_since = None;
            if register.revision.as_ref().map(Arc::as_ptr) == revision.as_ref().map(Arc::as_ptr) {
                register.names.insert((set, index), Some(name));
            }
            self.answered.notify_all();
        }
    }
}
