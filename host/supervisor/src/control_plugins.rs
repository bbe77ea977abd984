//! The plugins that the coordinator consults, which run in the supervisor alone.

use std::rc::Rc;
use std::sync::Arc;

use trainer_base::{Fault, FaultKind};
use trainer_control::{ControlPlugin, ControlPlugins, PluginStates, TRAINING_SET};
use trainer_core::{Decision, Epoch, Evaluation, Figure, Observation, Progress, Request, Revision};
use trainer_executor::{MetricAccumulators, StatefulCall};
use trainer_loader::Pipeline;
use trainer_sandbox::{Kind, Note, Restartable, Sampler, Scheduler, with_retry};
use trainer_setup::preflight::Run;
use trainer_setup::{Rescans, Resolved, check_rescannable};

use crate::sample_names::SampleNames;
use crate::save_check::SaveChecked;

pub struct SupervisorPlugins {
    sampler: SaveChecked<Sampler>,
    scheduler: SaveChecked<Scheduler>,
    /// How often the scheduler has been asked for learning rates.
    decided: u64,
    metrics: MetricAccumulators,
    training_set: Restartable<Pipeline>,
    revision: Option<Arc<Revision>>,
    /// `None` unless the config asks for them.
    pub rescans: Option<Rescans>,
    sample_names: Option<Arc<SampleNames>>,
    on_retry: Rc<dyn Fn(Note)>,
}

impl SupervisorPlugins {
    /// `on_retry` is told of each call that is retried.
    pub fn new(resolved: &Resolved, run: &Run, on_retry: impl Fn(Note) + 'static) -> Self {
        let on_retry: Rc<dyn Fn(Note)> = Rc::new(on_retry);
        let (data, groups) = (run.sampler_data(resolved), run.groups.clone());
        let (sampler, scheduler) = (run.sampler(resolved), resolved.bind("scheduler"));
        let source = run.sources[TRAINING_SET].clone();
        Self {
            sampler: SaveChecked::new((sampler, Kind::Sampler), on_retry.clone(), move |it| {
                Sampler::open(it, &data)
            }),
            scheduler: SaveChecked::new(
                (scheduler, Kind::Scheduler),
                on_retry.clone(),
                move |it| Scheduler::open(it, &groups),
            ),
            decided: 0,
            metrics: MetricAccumulators::new(&resolved.library, &run.run_spec, &on_retry),
            training_set: Restartable::new(None, move || Pipeline::of_dataset(&source)),
            revision: None,
            rescans: resolved.config.data.train.rescan.then(Rescans::default),
            sample_names: None,
            on_retry,
        }
    }

    /// Keeps `sample_names` on the revision that the ranks are on.
    #[must_use]
    pub fn leading(self, sample_names: Arc<SampleNames>) -> Self {
        Self { sample_names: Some(sample_names), ..self }
    }

    /// Restores both states now, so that one which is refused is found before training.
    pub fn try_states(&mut self, states: &PluginStates) -> Result<(), Fault> {
        self.rewind(states, None);
        self.sampler.own.read(&StatefulCall::Save, Sampler::save)?;
        self.scheduler.own.read(&StatefulCall::Save, Scheduler::save).map(drop)
    }

    fn follow(&mut self, revision: Option<Arc<Revision>>) {
        self.sample_names.iter().for_each(|sample_names| sample_names.follow(revision.clone()));
        self.revision = revision;
    }

    fn current(&self) -> Revision {
        self.revision.as_deref().cloned().unwrap_or_default()
    }

    /// Tries a revision on the training set, which gives it its length.
    fn adopt(&mut self, revision: Revision) -> Result<Arc<Revision>, Fault> {
        let tried = Arc::new(revision.clone());
        let length =
            with_retry(&*self.on_retry, || self.training_set.call(|it| it.revise(Some(&tried))))?;
        let revision = Arc::new(Revision { length, ..revision });
        self.follow(Some(revision.clone()));
        Ok(revision)
    }

    /// The first epoch keeps the index that the run began with, so that checkpoints hold one. Files
    /// that are half written may be complete by the next epoch, so a failure ends nothing.
    fn scan(&mut self, current: &Revision) -> Result<Arc<Vec<u8>>, Fault> {
        let Some(held) = &current.index else {
            return self
                .training_set
                .call(|it| Ok((*it.index_of(current)).as_ref().to_vec().into()));
        };
        let scanned = self.training_set.call(|it| {
            let index = Arc::new(it.rescan(current)?);
            check_rescannable(&index)?;
            it.revise(Some(&Revision { index: Some(index.clone()), ..current.clone() }.into()))
                .map(|_| index)
        });
        match scanned {
            Ok(index) if index != *held => return Ok(index),
            Err(fault) if fault.kind == FaultKind::Cancelled => return Err(fault),
            Err(fault) => {
                tracing::warn!("data.train.rescan: {fault}\n  The training set is unchanged.")
            }
            Ok(_) => {}
        }
        Ok(held.clone())
    }
}

impl ControlPlugins for SupervisorPlugins {
    fn prepare(&mut self, epoch: Epoch) -> Result<Request, Fault> {
        let request = self.sampler.change(StatefulCall::Prepare(epoch), |it| it.prepare(epoch))?;
        // Now, so that the epoch's first page is compared before a step uses it.
        if matches!(request, Request::Begin(_)) {
            self.sampler.state(Sampler::save, self.decided)?;
        }
        Ok(request)
    }

    fn page(&mut self, epoch: Epoch, first: u64, count: usize) -> Result<Vec<u64>, Fault> {
        self.sampler
            .read(&StatefulCall::Page(epoch, first, count), |it| it.page(epoch, first, count))
    }

    fn observe_samples(&mut self, seen: &Arc<Observation>) -> Result<(), Fault> {
        let ask = StatefulCall::ObserveSamples(seen.clone());
        self.sampler.change(ask, |it| it.observe(Observation::clone(seen)))?;
        if self.sampler.own.is_worth_saving() {
            self.sampler.save(Sampler::save)?;
        }
        Ok(())
    }

    fn revise(&mut self, change: Vec<u8>) -> Result<Arc<Revision>, Fault> {
        self.adopt(Revision { bytes: Some(change), ..self.current() })
    }

    fn rescan(&mut self, epoch: u64) -> Result<Option<Arc<Revision>>, Fault> {
        let Some(known) = self.rescans.as_ref().map(|rescans| rescans.of(epoch)) else {
            return Ok(None);
        };
        let current = self.current();
        let index = known.map_or_else(|| self.scan(&current), Ok)?;
        self.rescans.iter_mut().for_each(|rescans| rescans.remember(epoch, index.clone()));
        let is_news = current.index.as_ref() != Some(&index);
        is_news.then(|| self.adopt(Revision { index: Some(index), ..current })).transpose()
    }

    fn decide(&mut self, progress: Progress) -> Result<Decision, Fault> {
        self.decided += 1;
        self.scheduler.change(StatefulCall::Decide(progress), |it| it.decide(progress))
    }

    fn observe_evaluation(&mut self, evaluation: &Evaluation) -> Result<(), Fault> {
        let ask = StatefulCall::ObserveEvaluation(evaluation.clone());
        self.scheduler.change(ask, |it| it.observe(evaluation.clone()))
    }

    fn fold(&mut self, records: Vec<Vec<String>>) -> Result<(), Fault> {
        self.metrics.update(records)
    }

    fn metrics(&mut self) -> Result<Vec<Figure>, Fault> {
        self.metrics.compute()
    }

    fn states(&mut self) -> Result<PluginStates, Fault> {
        let sampler = self.sampler.state(Sampler::save, self.decided)?;
        Ok(PluginStates {
            sampler,
            scheduler: self.scheduler.state(Scheduler::save, self.decided)?,
        })
    }

    fn rewind(&mut self, states: &PluginStates, revision: Option<&Arc<Revision>>) {
        self.sampler.rewind(states.sampler.clone());
        self.scheduler.rewind(states.scheduler.clone());
        self.metrics.reset();
        self.training_set.discard();
        self.follow(revision.cloned());
    }

    fn blame(&self, plugin: ControlPlugin, how: String) -> Fault {
        match plugin {
            ControlPlugin::Sampler => self.sampler.broke_contract(how),
            ControlPlugin::Scheduler => self.scheduler.broke_contract(how),
        }
    }
}
