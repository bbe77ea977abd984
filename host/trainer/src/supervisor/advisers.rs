//! The plugins that the control machine consults, which run in the supervisor alone.

use trainer_base::Fault;
use trainer_control::{Adviser, Advisers};
use trainer_core::{Decision, Epoch, Evaluation, Figure, Observation, Progress, Request};
use trainer_loader::Pipeline;
use trainer_sandbox::{Metric, Sampler, Scheduler};

pub struct Plugins {
    pub sampler: Sampler,
    pub scheduler: Scheduler,
    pub metrics: Vec<Metric>,
    pub training_set: Pipeline,
}

impl Advisers for Plugins {
    fn prepare(&mut self, epoch: Epoch) -> Result<Request, Fault> {
        self.sampler.prepare(epoch)
    }

    fn page(&mut self, epoch: Epoch, first: u64, count: usize) -> Result<Vec<u64>, Fault> {
        self.sampler.page(epoch, first, count)
    }

    fn observe_samples(&mut self, observation: Observation) -> Result<(), Fault> {
        self.sampler.observe(observation)
    }

    fn revise(&mut self, revision: &[u8]) -> Result<u64, Fault> {
        self.training_set.revise(revision)
    }

    fn decide(&mut self, progress: Progress) -> Result<Decision, Fault> {
        self.scheduler.decide(progress)
    }

    fn observe_evaluation(&mut self, evaluation: Evaluation) -> Result<(), Fault> {
        self.scheduler.observe(evaluation)
    }

    fn fold(&mut self, records: &[Vec<String>]) -> Result<(), Fault> {
        self.metrics.iter_mut().zip(records).try_for_each(|(metric, records)| metric.fold(records))
    }

    fn figures(&mut self) -> Result<Vec<Figure>, Fault> {
        let each = self.metrics.iter_mut().map(Metric::finish).collect::<Result<Vec<_>, _>>()?;
        Ok(each.concat())
    }

    fn blame(&self, adviser: Adviser, how: String) -> Fault {
        match adviser {
            Adviser::Sampler => self.sampler.broke_contract(how),
            Adviser::Scheduler => self.scheduler.broke_contract(how),
        }
    }
}
