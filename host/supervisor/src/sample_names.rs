//! Finds the names of samples for reports. A name is needed just when its dataset is failing, so
//! the lookup runs on a thread that the run can do without.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use trainer_base::watch::{Cancel, Poll, Wait};
use trainer_base::{lock, watch};
use trainer_control::TRAINING_SET;
use trainer_core::Revision;
use trainer_loader::{Pipeline, Source};
use trainer_sandbox::Restartable;

const REMEMBERED: usize = 4096;

/// A dataset's number, and an index.
pub type SampleId = (usize, u64);

type Question = (SampleId, Option<Arc<Revision>>);

#[derive(Default)]
struct NameCache {
    revision: Option<Arc<Revision>>,
    /// `None` while it is asked for; then the name, unless the plugin failed to give one.
    names: HashMap<SampleId, Option<Option<String>>>,
    busy_since: Option<Instant>,
}

pub struct SampleNames {
    cache: Mutex<NameCache>,
    answered: Condvar,
    questions: Sender<Question>,
}

impl SampleNames {
    pub fn start(sources: Vec<Source>) -> io::Result<Arc<Self>> {
        let ((questions, asked), (cache, answered)) = (mpsc::channel(), Default::default());
        let sample_names = Arc::new(Self { cache, answered, questions });
        let this = sample_names.clone();
        thread::Builder::new().name("names".into()).spawn(move || this.serve(sources, asked))?;
        Ok(sample_names)
    }

    /// Says which revision of the training set indices now refer to.
    pub fn follow(&self, revision: Option<Arc<Revision>>) {
        let mut cache = lock(&self.cache);
        cache.revision = revision;
        cache.names.clear();
    }

    pub fn known(&self, id: SampleId) -> Option<String> {
        lock(&self.cache).names.get(&id)?.clone()?
    }

    /// The name if it is known by now. If not, it may be later.
    pub fn ask(&self, id: SampleId) -> Option<String> {
        self.look_up(&mut lock(&self.cache), id).flatten()
    }

    /// Waits for the name, unless the plugin has been in one call for longer than `patience`.
    pub fn name(&self, id: SampleId, patience: Duration) -> Option<String> {
        let wait = Wait { name: "a sample's name", limit: None, cancel: &Cancel::default() };
        let name = wait.until(|slice| {
            let mut cache = lock(&self.cache);
            let is_stuck = cache.busy_since.is_some_and(|since| since.elapsed() > patience);
            match self.look_up(&mut cache, id) {
                Some(name) => return Poll::Ready(name),
                None if is_stuck || watch::stop_signal().is_some() => return Poll::Ready(None),
                None => drop(
                    self.answered
                        .wait_timeout(cache, slice)
                        .unwrap_or_else(PoisonError::into_inner),
                ),
            }
            Poll::Pending
        });
        name.ok().flatten()
    }

    fn look_up(&self, cache: &mut NameCache, id: SampleId) -> Option<Option<String>> {
        if let Some(answer) = cache.names.get(&id) {
            return answer.clone();
        }
        if cache.names.len() >= REMEMBERED {
            cache.names.retain(|_, answer| answer.is_none());
        }
        if cache.names.len() >= REMEMBERED
            || self.questions.send((id, cache.revision.clone())).is_err()
        {
            return Some(None);
        }
        cache.names.insert(id, None);
        None
    }

    fn serve(&self, sources: Vec<Source>, questions: Receiver<Question>) {
        watch::make_thread_expendable();
        let open = |source: Source| Restartable::new(None, move || Pipeline::of_dataset(&source));
        let mut datasets: Vec<_> = sources.into_iter().map(open).collect();
        for ((set, index), revision) in questions {
            lock(&self.cache).busy_since = Some(Instant::now());
            let own = revision.as_ref().filter(|_| set == TRAINING_SET);
            let name = datasets.get_mut(set).and_then(|it| it.call(|it| it.name(index, own)).ok());
            let mut cache = lock(&self.cache);
            cache.busy_since = None;
            if cache.revision.as_ref().map(Arc::as_ptr) == revision.as_ref().map(Arc::as_ptr) {
                cache.names.insert((set, index), Some(name));
            }
            self.answered.notify_all();
        }
    }
}
