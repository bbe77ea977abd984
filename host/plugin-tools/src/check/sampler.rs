//! Runs a sampler through some epochs, serving its requests, and checks its indices.

use std::collections::HashSet;
use std::sync::Arc;

use trainer_base::Fault;
use trainer_base::limits::{SAMPLER_PAGE, SAMPLER_REQUESTS};
use trainer_config::schema::Keys;
use trainer_core::{Epoch, EpochPlan, Mode, Request, Revision, Scoring};
use trainer_executor::LossRunner;
use trainer_executor::observe;
use trainer_loader::{Load, Pipeline};
use trainer_sandbox::Sampler;

use super::harness::Harness;
use super::invariants::{Invariants, Probe, SaveRestore};
use super::network::Network;
use super::report::{Check, CheckLog, Failure, require};
use super::table;

const EPOCHS: u64 = 4;
/// Of each epoch: the positions that are checked, those that are asked for again, and those that
/// are trained on for a sampler that observes training.
const CHECKED: u64 = 1 << 22;
const ASKED_AGAIN: u64 = 100;
const OBSERVED: usize = 256;
/// A sampler that asks for more samples to be scored at once would keep the check waiting for
/// minutes.
const SCORED: usize = 20_000;

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let pipeline = harness.training()?;
    let data = pipeline.raw_description().clone();
    let Some(sampler) = table::open(log, &harness.subject, keys, |it| Sampler::open(it, &data))
    else {
        return Ok(());
    };
    let mut run =
        Run { harness, sampler, pipeline, revision: None, network: None, script: Vec::new() };
    log.check(Check::Indices, || {
        let plans = (0..EPOCHS).map(|number| run.epoch(number)).collect::<Result<Vec<_>, _>>()?;
        let distinct = if plans.iter().all(|plan| plan.distinct) { ", and distinct" } else { "" };
        let lengths: Vec<_> = plans.iter().map(|plan| plan.length).collect();
        Ok(format!("in range{distinct}, in epochs of {lengths:?}"))
    });
    if log.has_passed(Check::Indices) {
        let save_restore = Some(SaveRestore { save: Sampler::save, restore: Sampler::restore });
        let open = || Sampler::open(&harness.subject, &data);
        Invariants { open: &open, memory: Sampler::memory, save_restore, probes: run.script }
            .examine(log);
    }
    Ok(())
}

/// What a run does for a sampler, but with weights that stay as they began.
struct Run<'a> {
    harness: &'a Harness,
    sampler: Sampler,
    pipeline: Pipeline,
    revision: Option<Arc<Revision>>,
    /// Opened when the sampler first needs them.
    network: Option<(Network, LossRunner)>,
    /// The calls so far.
    script: Vec<Probe<'static, Sampler>>,
}

impl Run<'_> {
    fn epoch(&mut self, number: u64) -> Result<EpochPlan, Failure> {
        let (batch, key) =
            (self.harness.resolved.config.train.batch, self.harness.seed().at(number));
        for _ in 0..=SAMPLER_REQUESTS {
            let dataset_length = self.pipeline.raw_description().length;
            let epoch = Epoch { number, dataset_length, batch, key };
            let title = format!("`prepare` for epoch {number}");
            self.script.push(Probe::new(title, move |it: &mut Sampler| it.prepare(epoch)));
            match self.sampler.prepare(epoch)? {
                Request::Begin(plan) => return self.train(epoch, &plan).map(|()| plan),
                Request::Score(scoring) if scoring.indices.len() > SCORED => {
                    return Err(Failure::Skip(
                        "it asks for too many samples to be scored; check it on a smaller set",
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

    fn train(&mut self, epoch: Epoch, plan: &EpochPlan) -> Result<(), Failure> {
        let number = epoch.number;
        require!(plan.length > 0, "it planned no sample for epoch {number}");
        let (mut order, mut seen, end) = (Vec::new(), HashSet::new(), plan.length.min(CHECKED));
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

        let count = plan.length.min(ASKED_AGAIN);
        for first in [0, plan.length - count] {
            let title = format!("`page` of {count} from {first} in epoch {number}");
            self.script.push(Probe::divisible(
                title,
                count as usize,
                move |it: &mut Sampler, part| it.page(epoch, first + part.start as u64, part.len()),
            ));
        }
        if plan.observe.is_empty() {
            return Ok(());
        }
        order.truncate(OBSERVED);
        self.show(&Scoring { indices: order, tensors: plan.observe.clone() }, Some(Mode::Train))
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
                        let (data, loss) =
                            (self.pipeline.description(), harness.resolved.bind("loss"));
                        let runner = LossRunner::open(&loss, data, harness.limits())?;
                        unopened.insert((Network::open(harness, data, &batch)?, runner))
                    }
                };
                batch = network.run(mode, &batch)?;
                for (name, tensor) in
                    runner.evaluate(batch.clone(), trainer_core::Key(0), &[])?.per_sample
                {
                    batch.set(&name, tensor);
                }
            }
            let seen = observe(&batch, &wanted.tensors, indices.to_vec())?;
            self.sampler.observe(seen.clone())?;
            let title = format!("`observe` of {} samples", indices.len());
            self.script.push(Probe::new(title, move |it: &mut Sampler| it.observe(seen.clone())));
        }
        Ok(())
    }
}
