//! How often the model is confident, and how often it is right when it is.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Coverage {
    /// A sample is covered if its top probability is at least this.
    threshold: f32,
}

impl Default for Coverage {
    fn default() -> Self {
        Self { threshold: 0.5 }
    }
}

/// What `trainer predict` writes for a sample.
#[derive(Serialize, Deserialize)]
struct Record {
    class: i64,
    covered: bool,
    /// A set that is only predicted may have no targets.
    target: Option<i64>,
}

#[derive(Default)]
struct Tally {
    samples: u64,
    covered: u64,
    correct: u64,
}

impl Metric for Coverage {
    type Config = Self;
    type Record = Record;
    type Tally = Tally;

    fn open(config: Self, _data: &Description) -> Result<Self> {
        let Self { threshold } = config;
        ensure!((0.0..=1.0).contains(&threshold), key = "threshold", "it must be in [0, 1]");
        Ok(config)
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Record>> {
        let targets = batch.tensor("target").ok().map(Tensor::values::<i64>).transpose()?;
        let records =
            batch.tensor("output")?.each_row::<f32>()?.enumerate().map(|(nth, scores)| {
                let top =
                    (1..scores.len()).fold(0, |a, b| if scores[b] > scores[a] { b } else { a });
                let sum: f32 = scores.iter().map(|score| (score - scores[top]).exp()).sum();
                let target = targets.map(|targets| targets[nth]);
                Record { class: top as i64, covered: 1.0 / sum >= self.threshold, target }
            });
        Ok(records.collect())
    }

    fn fold(&self, tally: &mut Tally, record: Record) -> Result<()> {
        // A sample without a label is neither right nor wrong.
        let Some(target) = record.target.filter(|&it| it != Field::NO_CLASS) else { return Ok(()) };
        tally.samples += 1;
        tally.covered += u64::from(record.covered);
        tally.correct += u64::from(record.covered && target == record.class);
        Ok(())
    }

    fn finish(&self, tally: Tally) -> Result<Vec<Figure>> {
        let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        Ok(vec![
            Figure::new("coverage", share(tally.covered, tally.samples), Better::WhenHigher),
            Figure::new(
                "covered_accuracy",
                share(tally.correct, tally.covered),
                Better::WhenHigher,
            ),
        ])
    }
}

metric!(Coverage);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{classification_data, config, figures, json, scored_batch};

    use super::*;

    #[test]
    fn accuracy_counts_only_confident_samples() -> Result<()> {
        let table = json!({ "threshold": 0.9 });
        let coverage = Coverage::open(config(&table)?, &classification_data(&[4], 2))?;
        let (confident, unsure) = ([5.0, 0.0], [0.1, 0.0]);
        let batch = scored_batch(&[(confident, 0), (confident, 1), (unsure, 0)]);
        let figures = figures(&coverage, &batch)?;
        assert_eq!(*find(&figures, "coverage")?, 2.0 / 3.0);
        assert_eq!(*find(&figures, "covered_accuracy")?, 0.5);
        Ok(())
    }
}
