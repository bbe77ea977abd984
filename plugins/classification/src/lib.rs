//! Top-k accuracy, and precision, recall and F1 as scikit-learn's macro averages.

use std::collections::BTreeMap;

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// Each `k` to report `top_<k>` for: the share of samples whose target is among the `k` highest
    /// scores.
    top_k: OneOrMany<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self { top_k: OneOrMany(vec![1]) }
    }
}

struct Classification {
    top_k: Vec<usize>,
    names: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    /// The name of the predicted class.
    class: String,
    index: usize,
    /// JSON has no NaN, so scores that are not finite give `null`.
    probability: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<Target>,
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
        let quantity = target.is_some_and(|target| {
            target.dtype == Some(DType::Float32) && matches!(target.shape[..], [] | [Some(1)])
        });
        ensure!(!quantity, "`target` is a quantity, and this metric needs classes");
        Ok(Self { top_k, names: target.map(|target| target.classes.clone()).unwrap_or_default() })
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Record>> {
        let output = batch.tensor("output")?;
        let [size, classes @ (1..)] = output.shape[..] else {
            bail!("`output` has shape {:?}, not [batch, classes]", output.shape);
        };
        let rows = output.values::<f32>()?.chunks(classes).zip(targets(batch, size, classes)?);
        Ok(rows.map(|(scores, target)| self.record(scores, target)).collect())
    }

    fn fold(&self, tally: &mut Tally, record: Record) -> Result<()> {
        let Some(target) = record.target else { return Ok(()) };
        *tally.samples_by_rank.entry(target.rank).or_default() += 1.0;
        tally.classes.entry(record.index).or_default().predicted += 1.0;
        let counts = tally.classes.entry(target.index).or_default();
        counts.actual += 1.0;
        counts.correct += f64::from(record.index == target.index);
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
        // A class that is never predicted, or never occurs, has no correct sample and counts as 0.
        let macro_average = |name: &str, out_of: fn(&Counts) -> f64| {
            let scored = classes.values().filter(|counts| counts.correct > 0.0);
            let sum = scored.fold(0.0, |sum, counts| sum + counts.correct / out_of(counts));
            (name.to_owned(), sum / classes.len() as f64)
        };
        let figures = top_k.chain([
            macro_average("f1", |counts| (counts.predicted + counts.actual) / 2.0),
            macro_average("precision", |counts| counts.predicted),
            macro_average("recall", |counts| counts.actual),
        ]);
        Ok(figures.map(|(name, value)| Figure::new(name, value, Better::WhenHigher)).collect())
    }
}

impl Classification {
    fn record(&self, scores: &[f32], target: Option<usize>) -> Record {
        let name =
            |index: usize| self.names.get(index).cloned().unwrap_or_else(|| index.to_string());
        let index = best(scores);
        let probability =
            1.0 / scores.iter().map(|score| (score - scores[index]).exp()).sum::<f32>();
        let target = target.map(|index| {
            let ahead = (0..scores.len()).filter(|&other| beats(scores, other, index)).count();
            Target { class: name(index), index, rank: ahead + 1 }
        });
        let probability = probability.is_finite().then_some(probability);
        Record { class: name(index), index, probability, target }
    }
}

/// Each sample's class, if it has one. That of a soft target is its most probable.
fn targets(batch: &Batch, size: usize, classes: usize) -> Result<Vec<Option<usize>>> {
    let Ok(target) = batch.tensor("target") else { return Ok(vec![None; size]) };
    if target.dtype() == DType::Float32 && target.shape == [size, classes] {
        return Ok(target.values::<f32>()?.chunks(classes).map(|row| Some(best(row))).collect());
    }
    ensure!(target.shape == [size], "`target` is {}, not one class a sample", target.tensor_type());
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

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{classification_data, config, json};

    use super::*;

    fn figures(metric: &Classification, batch: &Batch) -> Result<Vec<(String, f64)>> {
        let mut tally = Tally::default();
        for record in metric.records(batch)? {
            metric.fold(&mut tally, config(&json!(record))?)?;
        }
        let rounded = |figure: Figure| (figure.name, (figure.value * 1e4).round() / 1e4);
        Ok(metric.finish(tally)?.into_iter().map(rounded).collect())
    }

    #[test]
    fn averages_run_over_the_classes_seen() -> Result<()> {
        let data = classification_data(&[1], 4);
        let metric = Classification::open(config(&json!({"top_k": [2, 1]}))?, &data)?;
        let one_hot = |best| (0..4).map(move |class| f32::from(class == best));
        let scores = [0, 2, 1, 0, 0, 1, 3].into_iter().flat_map(one_hot).collect();
        let batch = Batch::default()
            .with("output", Tensor::new([7, 4], scores)?)
            .with("target", Tensor::vector(vec![0, 1, 2, 0, 1, 2, Field::NO_CLASS]));
        let expected = [
            ("top_1", 0.3333),
            ("top_2", 0.5),
            ("f1", 0.2667),
            ("precision", 0.2222),
            ("recall", 0.3333),
        ];
        assert_eq!(
            figures(&metric, &batch)?,
            expected.map(|(name, value)| (name.to_owned(), value))
        );
        Ok(())
    }

    #[test]
    fn predictions_need_no_target() -> Result<()> {
        let metric = Classification { top_k: vec![1], names: vec!["cat".into(), "dog".into()] };
        let batch =
            Batch::default().with("output", Tensor::new([2, 2], vec![1.0, 1.0, f32::NAN, 0.0])?);
        let records = json!(metric.records(&batch)?);
        assert_eq!(records[0], json!({"class": "cat", "index": 0, "probability": 0.5}));
        assert!(records[1]["probability"].is_null());
        assert_eq!(figures(&metric, &batch)?, []);
        Ok(())
    }
}
