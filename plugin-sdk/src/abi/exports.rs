//! Each kind's interface, implemented for any type that has the kind's trait.

use trainer_core::Joined;
use trainer_core::wire::Wire;

use super::entropy;
use super::instance::{Reply, call, keep, reply};
use super::worlds::imports::trainer::plugin::{host, types as wit};
use super::worlds::{dataset, loss, metric, model, sampler, scheduler, transform};
use crate::config::{Table, parse, schema};
use crate::graph::Graph;
use crate::{
    Batch, Dependence, Epoch, Form, Key, Mode, Named, Objective, Result, Role, Sample, bail, ensure,
};

fn declaring<Config: Table>(depends_on: &[Dependence]) -> String {
    let mut schema = schema::<Config>();
    if let (Some(keys), [_, ..]) = (schema.as_object_mut(), depends_on) {
        keys.insert(Dependence::SCHEMA_KEY.into(), serde_json::json!(depends_on));
    }
    schema.to_string()
}

/// With its role's key.
pub struct Dataset<P>(P, Key);

impl<P: crate::Dataset> dataset::exports::trainer::plugin::dataset::Guest for Dataset<P> {
    fn schema() -> String {
        schema::<P::Config>().to_string()
    }

    fn build_index(config: String, role: wit::Role) -> Reply<()> {
        reply(|| {
            let role = Role::lift(role)?;
            entropy::follow(role.key);
            P::build_index(parse(&config)?, &role)
        })
    }

    fn open(config: String, role: wit::Role) -> Reply<()> {
        reply(|| {
            let role = Role::lift(role)?;
            entropy::follow(role.key);
            P::open(parse(&config)?, &role).map(|plugin| keep(Self(plugin, role.key)))
        })
    }

    fn describe() -> Reply<wit::Description> {
        call(|Self(plugin, _)| plugin.describe())
    }

    fn revise(revision: Vec<u8>) -> Reply<()> {
        call(|Self(plugin, _)| plugin.revise(&revision))
    }

    fn get(indices: Vec<u64>) -> Reply<Vec<wit::Sample>> {
        call(|this: &mut Self| this.named_samples(indices, |index| this.0.get(index)))
    }

    fn peek(indices: Vec<u64>, fields: Vec<String>) -> Reply<Vec<wit::Sample>> {
        call(|this: &mut Self| this.named_samples(indices, |index| this.0.peek(index, &fields)))
    }

    fn name(index: u64) -> Reply<String> {
        call(|Self(plugin, _)| plugin.name(index))
    }
}

impl<P: crate::Dataset> dataset::exports::trainer::plugin::stacks::Guest for Dataset<P> {
    fn get(indices: Vec<u64>) -> Reply<wit::Joined> {
        call(|this: &mut Self| {
            let samples = this.each_sample(indices, |index| this.0.get(index))?;
            Ok(Batch::stack(&samples).map_or_else(|| Joined::Loose(samples), Joined::Stacked))
        })
    }
}

impl<P: crate::Dataset> Dataset<P> {
    fn named_samples(
        &self,
        indices: Vec<u64>,
        get: impl Fn(u64) -> Result<Sample>,
    ) -> Result<Vec<Sample>> {
        self.each_sample(indices, |index| {
            let sample = get(index)?;
            Ok(Sample { name: self.0.name(index)?, ..sample })
        })
    }

    fn each_sample(
        &self,
        indices: Vec<u64>,
        get: impl Fn(u64) -> Result<Sample>,
    ) -> Result<Vec<Sample>> {
        let mut samples = Vec::with_capacity(indices.len());
        for (place, index) in (0..).zip(indices) {
            host::begin_sample(place);
            entropy::follow(self.1.at(index));
            samples.push(get(index)?);
        }
        Ok(samples)
    }
}

pub struct Transform<P>(P);

impl<P: crate::Transform> transform::exports::trainer::plugin::transform::Guest for Transform<P> {
    fn schema() -> String {
        schema::<P::Config>().to_string()
    }

    fn open(config: String, data: wit::Description) -> Reply<(wit::Stage, wit::Description)> {
        reply(|| {
            let mut data = Wire::lift(data)?;
            keep(Self(P::open(parse(&config)?, &mut data)?));
            Ok((P::STAGE, data))
        })
    }

    fn map_samples(samples: Vec<wit::Sample>, keys: Vec<u64>) -> Reply<Vec<wit::Sample>> {
        call(|Self(plugin)| {
            ensure!(samples.len() == keys.len(), "each sample needs one key");
            let mut samples: Vec<Sample> = Wire::lift(samples)?;
            for ((place, sample), key) in (0..).zip(&mut samples).zip(keys) {
                host::begin_sample(place);
                plugin.map_sample(sample, entropy::follow(Key(key)))?;
            }
            Ok(samples)
        })
    }

    fn collate(samples: Vec<wit::Sample>, key: u64) -> Reply<wit::Batch> {
        call(|Self(plugin)| plugin.collate(Wire::lift(samples)?, entropy::follow(Key(key))))
    }

    fn map_batch(batch: wit::Batch, key: u64) -> Reply<wit::Batch> {
        call(|Self(plugin)| {
            let mut batch = Wire::lift(batch)?;
            plugin.map_batch(&mut batch, entropy::follow(Key(key))).map(|()| batch)
        })
    }
}

impl<P: crate::Transform> transform::exports::trainer::plugin::transform_graph::Guest
    for Transform<P>
{
    fn build(inputs: Named<wit::TensorType>) -> Reply<Option<wit::Graph>> {
        // Known when it is compiled, so that other transforms do not carry the graph builder.
        if !P::HAS_GRAPH {
            return Ok(None);
        }
        let graph = call(|Self(plugin)| {
            let graph = Graph::new(Mode::Train, Wire::lift(inputs)?);
            plugin.build(&graph).map(|()| graph.finish().into_graph())
        });
        graph.map(Some)
    }
}

pub struct Sampler<P>(P);

impl<P: crate::Sampler> sampler::exports::trainer::plugin::sampler::Guest for Sampler<P> {
    fn schema() -> String {
        schema::<P::Config>().to_string()
    }

    fn open(config: String, data: wit::Description) -> Reply<()> {
        reply(|| P::open(parse(&config)?, &Wire::lift(data)?).map(Self).map(keep))
    }

    fn prepare(epoch: wit::Epoch) -> Reply<wit::Request> {
        call(|Self(plugin)| {
            let epoch = Epoch::lift(epoch)?;
            entropy::follow(epoch.key);
            plugin.prepare(&epoch)
        })
    }

    fn page(epoch: wit::Epoch, first: u64, count: u32) -> Reply<Vec<u64>> {
        call(|Self(plugin)| {
            let epoch = Epoch::lift(epoch)?;
            let positions = first..first.saturating_add(count.into());
            let index = |position| {
                entropy::follow(epoch.key.at(position));
                plugin.index(&epoch, position)
            };
            positions.map(index).collect::<Result<Vec<_>>>()
        })
    }

    fn observe(observation: wit::Observation) -> Reply<()> {
        call(|Self(plugin)| plugin.observe(Wire::lift(observation)?))
    }

    fn save() -> Reply<Vec<u8>> {
        call(|Self(plugin)| plugin.save())
    }

    fn restore(state: Vec<u8>) -> Reply<()> {
        call(|Self(plugin)| plugin.restore(&state))
    }
}

pub struct Model<P>(P);

impl<P: crate::Model> model::exports::trainer::plugin::model::Guest for Model<P> {
    fn schema() -> String {
        declaring::<P::Config>(P::DEPENDS_ON)
    }

    fn open(config: String, data: wit::Description) -> Reply<()> {
        reply(|| P::open(parse(&config)?, &Wire::lift(data)?).map(Self).map(keep))
    }

    fn build(mode: wit::Mode, inputs: Named<wit::TensorType>) -> Reply<wit::Graph> {
        call(|Self(plugin)| {
            let graph = Graph::new(Wire::lift(mode)?, Wire::lift(inputs)?);
            plugin.build(&graph).map(|()| graph.finish().into_graph())
        })
    }
}

pub struct GraphLoss<P>(P);

impl<P: crate::GraphLoss> loss::exports::trainer::plugin::loss::Guest for GraphLoss<P> {
    fn schema() -> String {
        declaring::<P::Config>(P::DEPENDS_ON)
    }

    fn open(config: String, data: wit::Description) -> Reply<wit::Objective> {
        reply(|| {
            let plugin = P::open(parse(&config)?, &Wire::lift(data)?)?;
            let objective = Objective { form: Form::Graph, ..plugin.objective() };
            keep(Self(plugin));
            Ok(objective)
        })
    }

    fn build(inputs: Named<wit::TensorType>) -> Reply<wit::Graph> {
        call(|Self(plugin)| {
            let graph = Graph::new(Mode::Train, Wire::lift(inputs)?);
            plugin.build(&graph).map(|()| graph.finish().into_graph())
        })
    }

    fn compute(_batch: wit::Batch, _want_gradients: bool) -> Reply<wit::LossValue> {
        reply::<_, crate::LossValue>(|| bail!("a loss in graph form does not compute"))
    }
}

pub struct SandboxLoss<P>(P);

impl<P: crate::SandboxLoss> loss::exports::trainer::plugin::loss::Guest for SandboxLoss<P> {
    fn schema() -> String {
        declaring::<P::Config>(P::DEPENDS_ON)
    }

    fn open(config: String, data: wit::Description) -> Reply<wit::Objective> {
        reply(|| {
            let plugin = P::open(parse(&config)?, &Wire::lift(data)?)?;
            let objective = Objective { form: Form::Sandbox, ..plugin.objective() };
            keep(Self(plugin));
            Ok(objective)
        })
    }

    fn build(_inputs: Named<wit::TensorType>) -> Reply<wit::Graph> {
        reply::<_, trainer_core::graph::Graph>(|| bail!("a loss in sandbox form has no graph"))
    }

    fn compute(batch: wit::Batch, want_gradients: bool) -> Reply<wit::LossValue> {
        call(|Self(plugin)| plugin.compute(&Wire::lift(batch)?, want_gradients))
    }
}

pub struct Metric<P: crate::Metric>(P, P::Tally);

impl<P: crate::Metric> metric::exports::trainer::plugin::metric::Guest for Metric<P> {
    fn schema() -> String {
        declaring::<P::Config>(P::DEPENDS_ON)
    }

    fn open(config: String, data: wit::Description) -> Reply<()> {
        reply(|| {
            keep(Self(P::open(parse(&config)?, &Wire::lift(data)?)?, Default::default()));
            Ok(())
        })
    }

    fn records(batch: wit::Batch) -> Reply<Vec<String>> {
        call(|Self(plugin, _)| {
            let records = plugin.records(&Wire::lift(batch)?)?;
            Ok(records.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?)
        })
    }

    fn fold(records: Vec<String>) -> Reply<()> {
        call(|Self(plugin, tally)| {
            records.iter().try_for_each(|json| {
                let record = serde_json::from_str(json).map_err(|error| {
                    // JSON has written it as null.
                    let why = "a record could not be read back; is a number in it not finite?";
                    crate::Error::new(format!("{why} {error}"))
                });
                plugin.fold(tally, record?)
            })
        })
    }

    fn finish() -> Reply<Vec<wit::Figure>> {
        call(|Self(plugin, tally)| plugin.finish(std::mem::take(tally)))
    }
}

pub struct Scheduler<P>(P);

impl<P: crate::Scheduler> scheduler::exports::trainer::plugin::scheduler::Guest for Scheduler<P> {
    fn schema() -> String {
        schema::<P::Config>().to_string()
    }

    fn open(config: String, groups: Vec<wit::Group>) -> Reply<()> {
        reply(|| P::open(parse(&config)?, Wire::lift(groups)?).map(Self).map(keep))
    }

    fn decide(progress: wit::Progress) -> Reply<wit::Decision> {
        call(|Self(plugin)| {
            entropy::follow(Key(0).at(progress.step));
            plugin.decide(&Wire::lift(progress)?)
        })
    }

    fn observe(evaluation: wit::Evaluation) -> Reply<()> {
        call(|Self(plugin)| plugin.observe(&Wire::lift(evaluation)?))
    }

    fn save() -> Reply<Vec<u8>> {
        call(|Self(plugin)| plugin.save())
    }

    fn restore(state: Vec<u8>) -> Reply<()> {
        call(|Self(plugin)| plugin.restore(&state))
    }
}
