//! scikit-learn's `roc_auc_score`. With more than two classes, it is the mean of each against the
//! rest.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;

struct Auc {
    classes: usize,
}

#[derive(Serialize, Deserialize)]
struct Record {
    /// The probability of each class, or of the second of two. One that is not finite is `null`.
    score: OneOrMany<Option<f64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<usize>,
}

impl Metric for Auc {
    type Config = ();
    type Record = Record;
    /// For each class that is scored: each sample's score, and whether it is of the class.
    type Tally = Vec<Vec<(f64, bool)>>;

    fn open(_config: (), data: &Description) -> Result<Self> {
        Ok(Self { classes: data.classes("target")?.len().max(2) })
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Record>> {
        let labels = batch.tensor("target").ok().map(Tensor::values::<i64>).transpose()?;
        let record = |(nth, row): (usize, &[f32])| {
            // A single logit is the second class's, against 0.
            let logits = (row.len() == 1)
                .then_some(0.0)
                .into_iter()
                .chain(row.iter().map(|&it| f64::from(it)));
            let (scored, top) = (logits.clone().count(), logits.clone().fold(f64::MIN, f64::max));
            ensure!(
                scored == self.classes,
                "`output` scores {scored} classes, and `target` has {}",
                self.classes
            );
            let exps = logits.map(|logit| (logit - top).exp());
            let total: f64 = exps.clone().sum();
            let score =
                OneOrMany(exps.skip(usize::from(scored == 2)).map(|it| Some(it / total)).collect());
            Ok(Record { score, label: labels.and_then(|all| (*all.get(nth)?).try_into().ok()) })
        };
        batch.tensor("output")?.each_row()?.enumerate().map(record).collect()
    }

    fn fold(
        &self,
        tally: &mut Self::Tally,
        Record { score: OneOrMany(scores), label }: Record,
    ) -> Result<()> {
        let Some(label) = label else { return Ok(()) };
        tally.resize(scores.len(), Vec::new());
        for ((all, score), class) in
            tally.iter_mut().zip(scores).zip(usize::from(self.classes == 2)..)
        {
            all.push((score.unwrap_or(f64::NAN), class == label));
        }
        Ok(())
    }

    fn finish(&self, tally: Self::Tally) -> Result<Vec<Figure>> {
        let areas = Vec::from_iter(tally.into_iter().filter_map(area));
        Ok(vec![Figure::new(
            "auc",
            areas.iter().sum::<f64>() / areas.len() as f64,
            Better::WhenHigher,
        )])
    }
}

/// The chance that a sample of the class outscores another, where a tie counts half. `None` unless
/// there are both.
fn area(mut samples: Vec<(f64, bool)>) -> Option<f64> {
    host::progress();
    if samples.iter().any(|(score, _)| score.is_nan()) {
        return Some(f64::NAN);
    }
    samples.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut wins, mut negatives) = (0.0, 0.0);
    for tied in samples.chunk_by(|a, b| a.0 == b.0) {
        let own = tied.iter().filter(|(_, is_positive)| *is_positive).count() as f64;
        let others = tied.len() as f64 - own;
        (wins, negatives) = (wins + own * (negatives + others / 2.0), negatives + others);
    }
    let pairs = negatives * (samples.len() as f64 - negatives);
    (pairs > 0.0).then(|| wins / pairs)
}

metric!(Auc);
