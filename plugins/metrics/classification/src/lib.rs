//! Top-k accuracy, and precision, recall and F1 as scikit-learn's macro averages.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::Serializer;
use trainer_sdk::Named;
use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// Each `k` to report `top_<k>` for: the fraction of samples whose target is among the `k`
    /// highest scores.
    top_k: OneOrMany<usize>,
    /// Also reports `top_1` as `accuracy`, for a loss that gives none.
    accuracy: bool,
    /// Puts every class's probability in each record.
    probabilities: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { top_k: OneOrMany(vec![1]), accuracy: false, probabilities: false }
    }
}

struct Classification {
    top_k: Vec<usize>,
    accuracy: bool,
    probabilities: bool,
    names: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Record {
    One(Prediction),
    /// For a sequence. `text` is the predicted classes, with spaces between.
    Row {
        text: String,
        places: Vec<Prediction>,
    },
}

#[derive(Serialize, Deserialize)]
struct Prediction {
    /// The name of the predicted class.
    class: String,
    index: usize,
    /// JSON has no NaN, so scores that are not finite give `null`.
    probability: Option<f32>,
    /// Each class's, by its name.
    #[serde(
        skip_serializing_if = "Vec::is_empty",
        skip_deserializing,
        serialize_with = "as_object"
    )]
    probabilities: Named<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<Target>,
}

fn as_object<S: Serializer>(named: &Named<f32>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(named.iter().map(|(name, value)| (name, value)))
}

#[derive(Serialize, Deserialize)]
struct Target {
    class: String,
    index: usize,
    /// 1 if the model scored it highest.
    rank: usize,
}

#[derive(Default)]
struct Tally {
    samples_by_rank: BTreeMap<usize, f64>,
    classes: BTreeMap<usize, Counts>,
}

#[derive(Default)]
struct Counts {
    predicted: f64,
    actual: f64,
    correct: f64,
}

impl Tally {
    fn add(&mut self, prediction: Prediction) {
        let Some(target) = prediction.target else { return };
        *self.samples_by_rank.entry(target.rank).or_default() += 1.0;
        self.classes.entry(prediction.index).or_default().predicted += 1.0;
        let counts = self.classes.entry(target.index).or_default();
        counts.actual += 1.0;
        counts.correct += f64::from(prediction.index == target.index);
    }
}

impl Metric for Classification {
    type Config = Config;
    type Record = Record;
    type Tally = Tally;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let mut top_k = config.top_k.0;
        ensure!(!top_k.contains(&0), key = "top_k", "k must be at least 1");
        top_k.sort_unstable();
        top_k.dedup();
        let target = data.field("target").ok();
        let is_regression = target.is_some_and(|target| {
            target.dtype == Some(DType::Float32) && matches!(target.shape[..], [] | [Some(1)])
        });
        ensure!(!is_regression, "`target` is a regression target, and this metric needs classes");
        let names = target.map(|target| target.classes.clone()).unwrap_or_default();
        Ok(Self { top_k, accuracy: config.accuracy, probabilities: config.probabilities, names })
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Record>> {
        let output = batch.tensor("output")?;
        let (size, classes, places) = match output.shape[..] {
            [size, classes @ (1..)] => (size, classes, None),
            [size, classes @ (1..), places @ (1..)] => (size, classes, Some(places)),
            _ => bail!(
                "`output` has shape {:?}, not [batch, classes] or [batch, classes, length]",
                output.shape
            ),
        };
        let shape: Vec<_> = [size].into_iter().chain(places).collect();
        let (targets, each) = (targets(batch, &shape, classes.max(2))?, places.unwrap_or(1));
        let records =
            output.values::<f32>()?.chunks(classes * each).enumerate().map(|(nth, all)| {
                let prediction = |place: usize| {
                    // A single logit is the positive class's, against 0.
                    let scores = all[place..].iter().step_by(each).copied();
                    let scores: Vec<_> =
                        (classes == 1).then_some(0.0).into_iter().chain(scores).collect();
                    self.prediction(&scores, targets[nth * each + place])
                };
                if places.is_none() {
                    return Record::One(prediction(0));
                }
                let places: Vec<_> = (0..unpadded(batch, nth, each)).map(prediction).collect();
                let text = places.iter().map(|it| &*it.class).collect::<Vec<_>>().join(" ");
                Record::Row { text, places }
            });
        Ok(records.collect())
    }

    fn fold(&self, tally: &mut Tally, record: Record) -> Result<()> {
        match record {
            Record::One(prediction) => tally.add(prediction),
            Record::Row { places, .. } => places.into_iter().for_each(|it| tally.add(it)),
        }
        Ok(())
    }

    fn finish(&self, Tally { samples_by_rank, classes }: Tally) -> Result<Vec<Figure>> {
        if classes.is_empty() {
            return Ok(Vec::new());
        }
        let within =
            |k: usize| samples_by_rank.range(..=k).fold(0.0, |sum, (_, count)| sum + count);
        let top_k =
            self.top_k.iter().map(|&k| (format!("top_{k}"), within(k) / within(usize::MAX)));
        let accuracy = self.accuracy.then(|| ("accuracy".into(), within(1) / within(usize::MAX)));
        // A class that is never predicted, or never occurs, has no correct sample and counts as 0.
        let macro_average = |name: &str, out_of: fn(&Counts) -> f64| {
            let scored = classes.values().filter(|counts| counts.correct > 0.0);
            let sum = scored.fold(0.0, |sum, counts| sum + counts.correct / out_of(counts));
            (name.to_owned(), sum / classes.len() as f64)
        };
        let figures = accuracy.into_iter().chain(top_k).chain([
            macro_average("f1", |counts| (counts.predicted + counts.actual) / 2.0),
            macro_average("precision", |counts| counts.predicted),
            macro_average("recall", |counts| counts.actual),
        ]);
        Ok(figures.map(|(name, value)| Figure::new(name, value, Better::WhenHigher)).collect())
    }
}

impl Classification {
    fn prediction(&self, scores: &[f32], target: Option<usize>) -> Prediction {
        let name =
            |index: usize| self.names.get(index).cloned().unwrap_or_else(|| index.to_string());
        let index = best(scores);
        let exps = scores.iter().map(|score| (score - scores[index]).exp());
        let probability = 1.0 / exps.clone().sum::<f32>();
        let wanted = exps.enumerate().take(if self.probabilities { scores.len() } else { 0 });
        let probabilities = wanted.map(|(class, exp)| (name(class), exp * probability)).collect();
        let target = target.map(|index| {
            let ahead = (0..scores.len()).filter(|&other| beats(scores, other, index)).count();
            Target { class: name(index), index, rank: ahead + 1 }
        });
        let probability = probability.is_finite().then_some(probability);
        Prediction { class: name(index), index, probability, probabilities, target }
    }
}

/// How many of a sample's places lie over its own input, where the micro-batch is padded.
fn unpadded(batch: &Batch, nth: usize, places: usize) -> usize {
    let own = || {
        let lengths = batch.tensor("input.lengths").ok()?.each_row::<i64>().ok()?.nth(nth)?;
        (batch.tensor("input").ok()?.shape.get(1) == Some(&places)).then(|| lengths[0] as usize)
    };
    own().map_or(places, |own| own.min(places))
}

/// Each place's class, if it has one. That of a soft target is its most probable.
fn targets(batch: &Batch, shape: &[usize], classes: usize) -> Result<Vec<Option<usize>>> {
    let size = shape.iter().product();
    let Ok(target) = batch.tensor("target") else { return Ok(vec![None; size]) };
    if target.dtype() == DType::Float32 && target.shape == [size, classes] {
        return Ok(target.values::<f32>()?.chunks(classes).map(|row| Some(best(row))).collect());
    }
    ensure!(
        target.shape == shape,
        "`target` is {}, not classes of {shape:?}",
        target.tensor_type()
    );
    let class = |&target: &i64| match target {
        Field::NO_CLASS => Ok(None),
        _ if (0..classes as i64).contains(&target) => Ok(Some(target as usize)),
        _ => bail!("`output` scores {classes} classes, and a `target` is {target}"),
    };
    target.values::<i64>()?.iter().map(class).collect()
}

/// A total order in which the first class wins a tie, as it does in `argmax`.
fn beats(scores: &[f32], a: usize, b: usize) -> bool {
    let order =
        scores[a].partial_cmp(&scores[b]).unwrap_or_else(|| scores[a].total_cmp(&scores[b]));
    order.then(b.cmp(&a)).is_gt()
}

fn best(scores: &[f32]) -> usize {
    (0..scores.len()).fold(0, |best, class| if beats(scores, class, best) { class } else { best })
}

metric!(Classification);
