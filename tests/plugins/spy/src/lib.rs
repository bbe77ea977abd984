//! A model and a loss that take any samples, a metric that keeps them as `samples.jsonl`, and a
//! sampler that shows how a batch is cut.

use serde_json::{Map, Value as Json, json};
use trainer_sdk::prelude::*;

struct Idle;

impl Model for Idle {
    type Config = ();

    fn open((): (), _data: &Description) -> Result<Self> {
        Ok(Self)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let size = graph.input("input")?.size(0)?;
        graph.output(
            "output",
            graph.parameter("weight", &[], Init::Constant(0.0))?.broadcast(&[size])?,
        )
    }
}

model!(Idle);

/// Reports `mean_target`, which tells what a sampler drew.
struct Watcher;

impl GraphLoss for Watcher {
    type Config = ();

    fn open((): (), _data: &Description) -> Result<Self> {
        Ok(Self)
    }

    fn objective(&self) -> Objective {
        Objective::new(Form::Graph).term("loss", 1.0, "count").metric(
            "mean_target",
            "count",
            Better::WhenHigher,
        )
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let output = graph.input("output")?;
        graph.output("mean_target", graph.input("target").unwrap_or(output).float()?.sum_all()?)?;
        trainer_sdk::regression::report_mean(output)
    }
}

graph_loss!(Watcher);

#[derive(Deserialize, JsonSchema)]
struct Spy {
    /// By default all but `output`.
    tensors: Option<Vec<String>>,
}

impl Metric for Spy {
    type Config = Self;
    type Record = Map<String, Json>;
    type Tally = String;

    fn open(config: Self, data: &Description) -> Result<Self> {
        host::keep("fields.json", &serde_json::to_vec(&data.fields)?).map(|()| config)
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Self::Record>> {
        let is_wanted = |name: &String| {
            self.tensors.as_ref().map_or(name != "output", |wanted| wanted.contains(name))
        };
        let record = |row: usize| {
            let tensors =
                batch.tensors.iter().filter(|(name, _)| is_wanted(name)).map(|(name, tensor)| {
                    let each = tensor.count() / batch.size;
                    let values =
                        with_elements!(&tensor.elements, all => json!(all[row * each..][..each]));
                    (name.clone(), json!({ "shape": tensor.shape[1..], "values": values }))
                });
            tensors.collect()
        };
        Ok((0..batch.size).map(record).collect())
    }

    fn fold(&self, lines: &mut String, record: Self::Record) -> Result<()> {
        *lines += &(serde_json::to_string(&record)? + "\n");
        Ok(())
    }

    fn finish(&self, lines: String) -> Result<Vec<Figure>> {
        host::keep("samples.jsonl", lines.as_bytes()).map(|()| Vec::new())
    }
}

metric!(Spy);

/// A P×K sampler, where P is 1: each micro-batch repeats the sample that has its number.
struct Grouped(Vec<u64>);

impl Sampler for Grouped {
    type Config = ();

    fn open((): (), _data: &Description) -> Result<Self> {
        let groups = host::micro_batches().into_iter().zip(0..);
        Ok(Self(groups.flat_map(|(size, nth)| vec![nth; size]).collect()))
    }

    fn prepare(&mut self, _epoch: &Epoch) -> Result<Request> {
        Ok(Request::Begin(EpochPlan {
            length: self.0.len() as u64,
            distinct: false,
            observe: Vec::new(),
        }))
    }

    fn index(&self, _epoch: &Epoch, position: u64) -> Result<u64> {
        Ok(self.0[position as usize])
    }
}

sampler!(Grouped);
