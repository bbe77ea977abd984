//! Plugins whose answers depend on all that they were ever told, so that any slip shows in the
//! weights.

use std::sync::Arc;

use trainer_base::{Fault, FaultKind};
use trainer_control::*;
use trainer_core::{
    Better, Decision, Epoch, EpochPlan, Evaluation, Figure, Key, Observation, Progress, Request,
    Revision, Scoring,
};

use super::scenario::TRAIN_LENGTH;

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Prepare(Epoch),
    Observe(Vec<u64>),
    Decide(Progress),
    Evaluated(u64),
    Fold(Vec<String>),
}

#[derive(Clone, Default)]
pub struct Script {
    /// The sampler scores and revises before each later epoch, and observes all but the second.
    pub is_active: bool,
    pub stops_at: Option<u64>,
    /// The learning rates depend on the planned steps.
    pub anneals: bool,
    pub calls: Vec<Call>,
    sampler: Key,
    requests: u64,
    scheduler: Key,
    metric: Key,
}

/// Each revision takes one sample away.
pub fn epoch_length(train_length: u64, is_active: bool, epoch: u64) -> u64 {
    train_length - if is_active { epoch } else { 0 }
}

impl ControlPlugins for Script {
    fn prepare(&mut self, epoch: Epoch) -> Result<Request, Fault> {
        self.calls.push(Call::Prepare(epoch));
        (self.sampler, self.requests) = (self.sampler.at(epoch.key.0), self.requests + 1);
        let asks = self.is_active && epoch.number > 0;
        Ok(match self.requests {
            1 if asks => {
                let first = self.sampler.0 % 40;
                let indices = (first..first + 20).collect();
                Request::Score(Scoring { indices, tensors: vec!["loss".into()] })
            }
            2 if asks => Request::Revise(vec![epoch.number as u8, self.sampler.0 as u8]),
            _ => {
                self.requests = 0;
                let observes = self.is_active && epoch.number != 1;
                let observe = observes.then(|| "loss".into()).into_iter().collect();
                Request::Begin(EpochPlan { observe, ..EpochPlan::permutation(&epoch) })
            }
        })
    }

    fn page(&mut self, epoch: Epoch, first: u64, count: usize) -> Result<Vec<u64>, Fault> {
        let mut order: Vec<_> = (0..epoch.dataset_length).collect();
        order.sort_by_cached_key(|&index| self.sampler.bits(index));
        Ok(order[first as usize..][..count].to_vec())
    }

    fn observe_samples(&mut self, seen: &Arc<Observation>) -> Result<(), Fault> {
        self.calls.push(Call::Observe(seen.indices.clone()));
        let losses = seen.tensors[0].1.values::<f32>().unwrap().iter().map(|&loss| loss as u64);
        self.sampler = seen.indices.iter().copied().chain(losses).fold(self.sampler, Key::at);
        Ok(())
    }

    fn revise(&mut self, change: Vec<u8>) -> Result<Arc<Revision>, Fault> {
        let length = epoch_length(TRAIN_LENGTH, true, change[0].into());
        Ok(Revision { index: None, bytes: Some(change), length }.into())
    }

    fn rescan(&mut self, _: u64) -> Result<Option<Arc<Revision>>, Fault> {
        Ok(None)
    }

    fn decide(&mut self, progress: Progress) -> Result<Decision, Fault> {
        self.calls.push(Call::Decide(progress));
        let Progress { step, epoch, step_in_epoch, steps_in_epoch, planned_steps } = progress;
        let horizon = if self.anneals { planned_steps } else { 0 };
        let told = [step, epoch, step_in_epoch, steps_in_epoch, horizon];
        self.scheduler = told.into_iter().fold(self.scheduler, Key::at);
        Ok(match self.stops_at == Some(step) {
            true => Decision::Stop,
            false => Decision::Rates(vec![self.scheduler.uniform(0).into()]),
        })
    }

    fn observe_evaluation(&mut self, evaluation: &Evaluation) -> Result<(), Fault> {
        self.calls.push(Call::Evaluated(evaluation.step));
        let values = evaluation.figures.iter().map(|figure| figure.value.to_bits());
        self.scheduler = values.fold(self.scheduler, Key::at);
        Ok(())
    }

    fn fold(&mut self, mut records: Vec<Vec<String>>) -> Result<(), Fault> {
        self.metric = records[0].iter().fold(self.metric, |hash, record| hash.named(record));
        self.calls.push(Call::Fold(records.remove(0)));
        Ok(())
    }

    fn metrics(&mut self) -> Result<Vec<Figure>, Fault> {
        let value = std::mem::take(&mut self.metric).uniform(0).into();
        Ok(vec![Figure::new("records", value, Better::WhenHigher)])
    }

    fn states(&mut self) -> Result<PluginStates, Fault> {
        let bytes = |key: Key| key.0.to_le_bytes().into();
        Ok(PluginStates { sampler: bytes(self.sampler), scheduler: bytes(self.scheduler) })
    }

    fn rewind(&mut self, states: &PluginStates, _: Option<&Arc<Revision>>) {
        let key = |bytes: &[u8]| Key(u64::from_le_bytes(bytes.try_into().unwrap()));
        (self.sampler, self.scheduler) = (key(&states.sampler), key(&states.scheduler));
        (self.requests, self.metric) = Default::default();
    }

    fn blame(&self, _: ControlPlugin, how: String) -> Fault {
        Fault::new(FaultKind::Contract, how)
    }
}
