//! Takes a sampler through epochs, and serves its requests as a run would, but with weights that
//! stay as they began.

use std::collections::HashSet;
use std::sync::Arc;

use trainer_base::Fault;
use trainer_base::limits::{SAMPLER_PAGE, SAMPLER_REQUESTS};
use trainer_core::{Description, Epoch, EpochPlan, Key, Mode, Request, Revision, Scoring};
use trainer_executor::{LossRunner, StatefulCall, observe};
use trainer_loader::{Load, Pipeline};
use trainer_sandbox::{Binding, Sampler};

use crate::failure::{Failure, require};
use crate::harness::Harness;
use crate::network::Network;

/// The positions of an epoch that are read, at most.
pub const POSITIONS: u64 = 1 << 22;
/// Of each epoch: the positions at either end that are kept among the calls, and those that are
/// trained on for a sampler that observes training.
const ENDS: u64 = 100;
const OBSERVED: usize = 256;
/// A sampler that asks for more samples to be scored at once would take minutes.
const SCORED: usize = 20_000;

/// The sampler's table, told how a step is cut, and the training set as it sees it.
pub fn sampler_in(harness: &Harness) -> Result<(Binding, Description), Fault> {
    let (training, resolved) = (harness.data(Mode::Train)?, &harness.resolved);
    let loss = LossRunner::open(&harness.bind("loss"), training.description(), harness.limits())?;
    let micro_batches = resolved.config.train.batching().as_seen_by(&loss.objective).sizes();
    Ok((Binding { micro_batches, ..harness.subject.clone() }, training.raw_description().clone()))
}

pub struct Epochs<'a> {
    harness: &'a Harness,
    seed: Key,
    sampler: Sampler,
    pipeline: Pipeline,
    revision: Option<Arc<Revision>>,
    /// Opened when the sampler first needs them.
    network: Option<(Network, LossRunner)>,
    /// Those so far, with only some of the pages.
    pub calls: Vec<StatefulCall>,
}

impl<'a> Epochs<'a> {
    pub fn new(harness: &'a Harness, sampler: Sampler, seed: Key) -> Result<Self, Fault> {
        let (pipeline, calls) = (harness.data(Mode::Train)?, Vec::new());
        Ok(Self { harness, seed, sampler, pipeline, revision: None, network: None, calls })
    }

    /// Gives the epoch's plan, and its first indices. Epochs must come in order.
    pub fn run(&mut self, number: u64, most: u64) -> Result<(EpochPlan, Vec<u64>), Failure> {
        let (batch, key) = (self.harness.resolved.config.train.batch, self.seed.named("sampler"));
        for _ in 0..=SAMPLER_REQUESTS {
            let dataset_length = self.pipeline.raw_description().length;
            let epoch = Epoch { number, dataset_length, batch, key: key.at(number) };
            self.calls.push(StatefulCall::Prepare(epoch));
            match self.sampler.prepare(epoch)? {
                Request::Begin(plan) => return self.train(epoch, &plan, most).map(|it| (plan, it)),
                Request::Score(scoring) if scoring.indices.len() > SCORED => {
                    return Err(Failure::Skip(
                        "it asks for too many samples to be scored; try it on a smaller set",
                    ));
                }
                Request::Score(scoring) => self.show(&scoring, Some(Mode::Evaluate))?,
                Request::Read(scoring) => self.show(&scoring, None)?,
                Request::Revise(bytes) => {
                    let revision = Revision { bytes: Some(bytes), ..Revision::default() };
                    let length = self.pipeline.revise(Some(&revision.clone().into()))?;
                    self.revision = Some(Revision { length, ..revision }.into());
                }
            }
        }
        Err(Failure::Wrong(format!(
            "it made {SAMPLER_REQUESTS} requests without beginning an epoch"
        )))
    }

    fn train(&mut self, epoch: Epoch, plan: &EpochPlan, most: u64) -> Result<Vec<u64>, Failure> {
        let number = epoch.number;
        require!(plan.length > 0, "it planned no sample for epoch {number}");
        let (mut order, mut seen, end) = (Vec::new(), HashSet::new(), plan.length.min(most));
        for first in (0..end).step_by(SAMPLER_PAGE) {
            let count = (end - first).min(SAMPLER_PAGE as u64) as usize;
            order.extend(self.sampler.page(epoch, first, count)?);
        }
        self.check_range(&order)?;
        if let Some(index) = order.iter().find(|&&index| plan.distinct && !seen.insert(index)) {
            let how =
                format!("it promised distinct indices, and gave {index} twice in epoch {number}");
            return Err(Failure::Wrong(how));
        }

        let count = plan.length.min(ENDS);
        let last = self.sampler.page(epoch, plan.length - count, count as usize)?;
        self.check_range(&last)?;
        let ends = [0, plan.length - count].map(|it| StatefulCall::Page(epoch, it, count as usize));
        self.calls.extend(ends);
        if !plan.observe.is_empty() {
            let indices = order.iter().copied().take(OBSERVED).collect();
            self.show(&Scoring { indices, tensors: plan.observe.clone() }, Some(Mode::Train))?;
        }
        Ok(order)
    }

    fn check_range(&self, indices: &[u64]) -> Result<(), Failure> {
        let (most, length) = (indices.iter().max(), self.pipeline.raw_description().length);
        let most = most.copied().unwrap_or(0);
        require!(most < length, "it gave index {most}, and the dataset has {length} samples");
        Ok(())
    }

    /// Makes the sampler observe tensors of some samples. With no mode, they are the dataset's own.
    fn show(&mut self, wanted: &Scoring, mode: Option<Mode>) -> Result<(), Failure> {
        self.check_range(&wanted.indices)?;
        let harness = self.harness;
        for indices in wanted.indices.chunks(harness.resolved.config.train.batching().micro_batch) {
            let only = mode.is_none().then(|| wanted.tensors.clone());
            let load = Load { revision: self.revision.clone(), only, ..harness.load(indices) };
            let mut batch = self.pipeline.load(&load)?;
            if let Some(mode) = mode {
                let (network, runner) = match &mut self.network {
                    Some(opened) => opened,
                    unopened => {
                        let (data, loss) = (self.pipeline.description(), harness.bind("loss"));
                        let runner = LossRunner::open(&loss, data, harness.limits())?;
                        unopened
                            .insert((Network::pretrained(harness, &self.pipeline, &batch)?, runner))
                    }
                };
                batch = network.run(mode, &batch)?;
                for (name, tensor) in runner.evaluate(batch.clone(), Key(0), &[])?.per_sample {
                    batch.set(&name, tensor);
                }
            }
            let seen = observe(&batch, &wanted.tensors, indices.to_vec());
            let seen =
                seen.map_err(|error| error.at("among the tensors that `prepare` asks for"))?;
            self.sampler.observe(seen.clone())?;
            self.calls.push(StatefulCall::ObserveSamples(seen.into()));
        }
        Ok(())
    }
}
