//! A small job that no standard plugin could do: tell whether a string of digits has more high ones
//! than low. Samples are ragged and carry text; the model is recurrent; the loss has two terms; the
//! sampler scores, observes and revises; the scheduler watches evaluations and stops the run.

use trainer_sdk::prelude::*;

const FIRST_LENGTH: u64 = 100;
const WIDTH: usize = 8;

struct Strings {
    key: Key,
    length: u64,
}

impl Dataset for Strings {
    type Config = ();

    fn open((): (), role: &Role) -> Result<Self> {
        Ok(Self { key: role.key, length: FIRST_LENGTH })
    }

    fn describe(&self) -> Result<Description> {
        let digits = Field { shape: vec![None], ..Field::tensor("input", DType::Int64, &[]) };
        let target = Field::class("target", vec!["low".into(), "high".into()]);
        Ok(Description { length: self.length, fields: vec![digits, target, Field::text("spelt")] })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        ensure!(index < self.length, "sample {index} is not revealed yet");
        let mut random = self.key.at(index).stream();
        let digits: Vec<_> =
            (0..1 + 2 * random.below(3)).map(|_| random.below(10) as i64).collect();
        let is_high = 2 * digits.iter().filter(|&&digit| digit >= 5).count() > digits.len();
        let spelt: String = digits.iter().map(i64::to_string).collect();
        let sample = Sample::default().with("target", Tensor::scalar(i64::from(is_high)));
        Ok(sample.with("input", Tensor::vector(digits)).with_text("spelt", spelt))
    }

    fn revise(&mut self, revision: &[u8]) -> Result<()> {
        self.length = state::restore(revision)?;
        Ok(())
    }
}

/// Gives each sample of a micro-batch a random weight.
#[derive(Deserialize, JsonSchema)]
struct Weigh {
    /// It panics on a micro-batch with this among its inputs.
    chokes_on: Option<f32>,
}

impl Transform for Weigh {
    type Config = Self;
    const STAGE: Stage = Stage::Batch;

    fn open(config: Self, _: &mut Description) -> Result<Self> {
        Ok(config)
    }

    fn map_batch(&self, batch: &mut Batch, key: Key) -> Result<()> {
        if let Some(bone) = self.chokes_on {
            assert!(!batch.tensor("input")?.values::<f32>()?.contains(&bone), "it choked");
        }
        let weights = (0..batch.size as u64).map(|nth| 0.5 + key.uniform(nth));
        batch.set("weight", Tensor::vector(weights.collect()));
        Ok(())
    }
}

/// Before each epoch but the first: scores all that is revealed, then reveals 20 more.
#[derive(Default, Serialize, Deserialize)]
struct RevealingSampler {
    requests: u32,
    /// A hash of all that it has observed, in order. The next epoch starts where this says.
    memory: u64,
    observed: u64,
}

impl Sampler for RevealingSampler {
    type Config = ();

    fn open((): (), _: &Description) -> Result<Self> {
        Ok(Self::default())
    }

    fn prepare(&mut self, epoch: &Epoch) -> Result<Request> {
        let (length, tensors) = (epoch.dataset_length, vec!["sample_loss".to_owned()]);
        self.requests += 1;
        Ok(match self.requests % 3 {
            2 => Request::Score(Scoring { indices: (0..length).collect(), tensors }),
            0 => Request::Revise(state::save(&(length + 20))?),
            _ => {
                host::keep("observed.txt", self.observed.to_string().as_bytes())?;
                Request::Begin(EpochPlan { observe: tensors, ..EpochPlan::permutation(epoch) })
            }
        })
    }

    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
        Ok((position + self.memory % epoch.dataset_length) % epoch.dataset_length)
    }

    fn observe(&mut self, observation: Observation) -> Result<()> {
        let losses = find(&observation.tensors, "sample_loss")?.values::<f32>()?;
        for (&index, loss) in observation.indices.iter().zip(losses) {
            self.memory = Key(self.memory).at(index).bits(loss.to_bits().into());
            self.observed += 1;
        }
        Ok(())
    }

    fn save(&self) -> Result<Vec<u8>> {
        state::save(self)
    }

    fn restore(&mut self, saved: &[u8]) -> Result<()> {
        *self = state::restore(saved)?;
        Ok(())
    }
}

struct Recurrent;

impl Model for Recurrent {
    type Config = ();

    fn open((): (), _: &Description) -> Result<Self> {
        Ok(Self)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (digits, lengths) = (graph.input("input")?, graph.input("input.lengths")?.float()?);
        let table = graph.parameter("table", &[10, WIDTH], Init::Normal((0.0, 0.5)))?;
        let scale = graph.frozen("scale", &[1], Init::Constant(2.0))?;
        graph.buffer("average_table", &[10, WIDTH], Init::Constant(0.0))?;
        if graph.is_training() {
            graph.update_follow("average_table", "table", 0.5)?;
        }
        let mut state = graph.full(&[digits.size(0)?, WIDTH], 0.0)?;
        for time in 0..digits.size(1)? {
            let read = table.take(0, digits.at(1, time)?)?;
            let next = (nn::linear(state, "cell", WIDTH)? + read)?.tanh()?;
            state = lengths.gt(time as f32)?.select(next, state)?;
        }
        graph.output("state", state)?;
        graph.output("output", (nn::linear(state, "head", 2)? * scale)?)
    }
}

struct TwoTerms;

impl GraphLoss for TwoTerms {
    type Config = ();

    fn open((): (), _: &Description) -> Result<Self> {
        Ok(Self)
    }

    fn objective(&self) -> Objective {
        Objective::new(Form::Graph)
            .term("surprise", 1.0, "weight")
            .term("size", 0.01, "digits")
            .coupled()
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (target, weight) = (graph.input("target")?.unsqueeze(1)?, graph.input("weight")?);
        let likelihood = graph.input("output")?.log_softmax(1)?.gather(1, target)?.squeeze(1)?;
        let surprise = (likelihood * -1.0)?;
        graph.output("sample_loss", surprise)?;
        graph.output("surprise", (surprise * weight)?.sum_all()?)?;
        graph.output("weight", weight.sum_all()?)?;
        graph.output("size", graph.input("state")?.abs()?.sum_all()?)?;
        graph.output("digits", graph.input("input.lengths")?.float()?.sum_all()?)
    }
}

struct Accuracy;

impl Metric for Accuracy {
    type Config = ();
    /// The sample's text, and whether the model calls it high.
    type Record = (String, bool);
    type Tally = Vec<bool>;

    fn open((): (), _: &Description) -> Result<Self> {
        Ok(Self)
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Self::Record>> {
        let says_high =
            batch.tensor("output")?.values::<f32>()?.chunks(2).map(|row| row[1] > row[0]);
        Ok(find(&batch.texts, "spelt")?.iter().cloned().zip(says_high).collect())
    }

    fn fold(&self, tally: &mut Vec<bool>, (spelt, says_high): Self::Record) -> Result<()> {
        tally.push(
            says_high == (2 * spelt.bytes().filter(|&digit| digit >= b'5').count() > spelt.len()),
        );
        Ok(())
    }

    fn finish(&self, tally: Vec<bool>) -> Result<Vec<Figure>> {
        let right = tally.iter().filter(|&&is_right| is_right).count();
        Ok(vec![Figure::new("right", right as f64 / tally.len() as f64, Better::WhenHigher)])
    }
}

/// Makes the learning rate follow the last evaluation's loss, and stops after six of them.
struct LossScheduler {
    rate: f64,
    losses: Vec<f64>,
}

impl Scheduler for LossScheduler {
    type Config = ();

    fn open((): (), groups: Vec<Group>) -> Result<Self> {
        Ok(Self { rate: groups[0].rate, losses: Vec::new() })
    }

    fn decide(&mut self, _: &Progress) -> Result<Decision> {
        let rate = self.rate * self.losses.last().unwrap_or(&1.0);
        Ok(if self.losses.len() == 6 { Decision::Stop } else { Decision::Rates(vec![rate]) })
    }

    fn observe(&mut self, evaluation: &Evaluation) -> Result<()> {
        self.losses.push(evaluation.figures[0].value);
        Ok(())
    }

    fn save(&self) -> Result<Vec<u8>> {
        state::save(&self.losses)
    }

    fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.losses = state::restore(saved)?;
        Ok(())
    }
}

dataset!(Strings);
transform!(Weigh);
sampler!(RevealingSampler);
model!(Recurrent);
graph_loss!(TwoTerms);
metric!(Accuracy);
scheduler!(LossScheduler);
