//! Every kind of plugin in one file. Each does the least that works, until the sample index, step or
//! call that its `at` names; there it does what `does` says.

use std::hint::black_box;

use trainer_sdk::prelude::*;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Act {
    #[default]
    Nothing,
    Refuse,
    Panic,
    Spin,
    /// Spins, and reports progress all the while.
    Stall,
    Hoard,
    Recurse,
    Shout,
    /// Returns something that the contract forbids.
    Lie,
    Repeat,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Unruly {
    does: Act,
    at: u64,
    path: Option<String>,
    /// A file that the dataset reads at `at`.
    peek: Option<String>,
}

fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box(recurse(depth + 1)) + 1 }
}

impl Unruly {
    /// Misbehaves if it is time to; the lies are left to the caller.
    fn act(&self, now: u64) -> Result<Act> {
        let mut hoard = Vec::new();
        match if now == self.at { self.does } else { Act::Nothing } {
            Act::Refuse => bail!("no, thank you"),
            Act::Panic => panic!("the sky is falling"),
            Act::Spin => loop {
                black_box(());
            },
            Act::Stall => loop {
                host::progress();
            },
            Act::Hoard => loop {
                hoard.push(black_box(vec![1u8; 1 << 20]));
            },
            Act::Recurse => bail!("came back from {} deep", recurse(0)),
            Act::Shout => host::warn("\u{1b}[2Jloud\nerror: forged"),
            other => return Ok(other),
        }
        Ok(Act::Nothing)
    }
}

impl Dataset for Unruly {
    type Config = Self;

    fn open(config: Self, _: &Role) -> Result<Self> {
        Ok(config)
    }

    fn describe(&self) -> Result<Description> {
        let target = Field::class("target", vec!["even".into(), "odd".into()]);
        Ok(Description {
            length: 280,
            fields: vec![Field::tensor("input", DType::Float32, &[2]), target],
        })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        if let Some(peek) = self.peek.as_ref().filter(|_| index == self.at) {
            let path = self.path.as_ref().map_or(peek.clone(), |folder| files::join(folder, peek));
            let bytes = files::read(if peek.starts_with('/') { peek } else { &path })?;
            host::info(format!("peeked at {}", String::from_utf8_lossy(&bytes)));
        }
        let class = if self.act(index)? == Act::Lie { 7 } else { index as i64 % 2 };
        let input = Tensor::vector(vec![index as f32, class as f32]);
        Ok(Sample::default().with("input", input).with("target", Tensor::scalar(class)))
    }

    fn name(&self, index: u64) -> Result<String> {
        Ok(format!("item-{index}"))
    }
}

impl Transform for Unruly {
    type Config = Self;

    fn open(config: Self, _: &mut Description) -> Result<Self> {
        Ok(config)
    }

    fn map_sample(&self, sample: &mut Sample, _: Key) -> Result<()> {
        if self.act(sample.tensor("input")?.values::<f32>()?[0] as u64)? == Act::Lie {
            sample.set("input", Tensor::vector(vec![0.0f32; 3]));
        }
        Ok(())
    }
}

impl Sampler for Unruly {
    type Config = Self;

    fn open(config: Self, _: &Description) -> Result<Self> {
        Ok(config)
    }

    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
        Ok(match self.act(epoch.number * epoch.dataset_length + position)? {
            Act::Lie => epoch.dataset_length,
            Act::Repeat => 0,
            _ => position,
        })
    }
}

/// `at` is a micro-batch's size.
impl Model for Unruly {
    type Config = Self;

    fn open(config: Self, _: &Description) -> Result<Self> {
        Ok(config)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let input = graph.input("input")?;
        let lies = self.act(input.size(0)? as u64)? == Act::Lie;
        graph.output("output", nn::linear(input, if lies { "other" } else { "layer" }, 2)?)
    }
}

/// `at` is the index of a micro-batch's first sample, here and for the metric.
impl SandboxLoss for Unruly {
    type Config = Self;

    fn open(config: Self, _: &Description) -> Result<Self> {
        Ok(config)
    }

    fn compute(&self, batch: &Batch, _: bool) -> Result<LossValue> {
        let rows = if self.act(first_index(batch)?)? == Act::Lie { 99 } else { batch.size };
        let gradient = Tensor::new([rows, 2], vec![0.0f32; rows * 2])?;
        let totals = LossValue::default().total("loss", 0.0).total("count", batch.size as f32);
        Ok(totals.gradient("loss", "output", gradient))
    }
}

impl Metric for Unruly {
    type Config = Self;
    type Record = ();
    type Tally = ();

    fn open(config: Self, _: &Description) -> Result<Self> {
        Ok(config)
    }

    fn records(&self, batch: &Batch) -> Result<Vec<()>> {
        Ok(vec![(); batch.size + usize::from(self.act(first_index(batch)?)? == Act::Lie)])
    }

    fn fold(&self, (): &mut (), (): ()) -> Result<()> {
        Ok(())
    }

    fn finish(&self, (): ()) -> Result<Vec<Figure>> {
        Ok(Vec::new())
    }
}

impl Scheduler for Unruly {
    type Config = Self;

    fn open(config: Self, _: Vec<Group>) -> Result<Self> {
        Ok(config)
    }

    fn decide(&mut self, progress: &Progress) -> Result<Decision> {
        Ok(Decision::Rates(vec![if self.act(progress.step)? == Act::Lie {
            f64::NAN
        } else {
            1e-5
        }]))
    }
}

fn first_index(batch: &Batch) -> Result<u64> {
    Ok(batch.tensor("input")?.values::<f32>()?[0] as u64)
}

dataset!(Unruly);
transform!(Unruly);
sampler!(Unruly);
model!(Unruly);
sandbox_loss!(Unruly);
metric!(Unruly);
scheduler!(Unruly);
