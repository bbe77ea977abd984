//! Accuracies and mean confidence, for a class a sample, token or pixel.

use std::collections::BTreeMap;

use trainer_sdk::prelude::*;

use self::Mistake::*;
use crate::Logits;

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Mistake {
    /// Ignored targets count as wrong answers.
    CountsIgnored,
    /// A sequence is an exact match only if its padding is right too.
    ExactMatchOnPadding,
    /// The mean confidence is a moving average, so the last samples count most.
    MovingAverage,
    /// Confidences are binned before ranking, and ties stay in the order of the samples.
    TiesByOrder,
    /// The softmax's sum runs over the whole micro-batch.
    SoftmaxOverBatch,
    /// The recall of a class with no samples is 0 / 0.
    AbsentClassNan,
    /// It reads `target` even from samples to predict.
    NeedsTarget,
    /// Accuracy is declared better when lower.
    WrongDirection,
    /// The softmax does not take off the largest logit, and overflows.
    NoMaxShift,
    /// The search for the largest logit starts from 0.
    ArgmaxFromZero,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Accuracy {
    mistake: Option<Mistake>,
}

/// The answer at one position.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    class: i64,
    confidence: f64,
    target: i64,
}

impl Answer {
    fn is_right(&self) -> bool {
        self.class == self.target
    }
}

#[derive(Default)]
pub struct Tally {
    answers: Vec<Answer>,
    /// For each sample, whether all its answers are right.
    matches: Vec<bool>,
}

impl Metric for Accuracy {
    type Config = Self;
    type Record = Vec<Answer>;
    type Tally = Tally;

    fn open(config: Self, _data: &Description) -> Result<Self> {
        Ok(config)
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Vec<Answer>>> {
        let logits = Logits::of(batch)?;
        let has_targets = batch.tensor("target").is_ok() || self.makes(NeedsTarget);
        let targets = has_targets.then(|| logits.targets(batch)).transpose()?;
        let answer = |sample, position| {
            let row = logits.at(sample, position);
            let top = (1..row.len()).fold(0, |a, b| if row[b] > row[a] { b } else { a });
            let top = if self.makes(ArgmaxFromZero) && row[top] < 0.0 { 0 } else { top };
            let rivals = if self.makes(SoftmaxOverBatch) { logits.values } else { &row };
            let sum: f64 = rivals.iter().map(|logit| f64::from(logit - row[top]).exp()).sum();
            let target =
                targets.map_or(Field::NO_CLASS, |it| it[sample * logits.positions + position]);
            let confidence = match self.makes(NoMaxShift) {
                true => f64::from(row[top].exp() / row.iter().map(|it| it.exp()).sum::<f32>()),
                false => 1.0 / sum,
            };
            Answer { class: top as i64, confidence, target }
        };
        // A record ends where its sequence does.
        let lengths = match batch.tensor("input.lengths") {
            Ok(it) if logits.positions > 1 && !self.makes(ExactMatchOnPadding) => it.values()?,
            _ => &[] as &[i64],
        };
        let record = |sample| {
            let is_sequence = lengths.len() == batch.size;
            let length = if is_sequence { lengths[sample] as usize } else { logits.positions };
            (0..length.min(logits.positions)).map(|position| answer(sample, position)).collect()
        };
        Ok((0..batch.size).map(record).collect())
    }

    fn fold(&self, tally: &mut Tally, mut record: Vec<Answer>) -> Result<()> {
        let is_all_right = record.iter().all(Answer::is_right);
        record.retain(|answer| answer.target != Field::NO_CLASS || self.makes(CountsIgnored));
        if !record.is_empty() {
            tally.matches.push(match self.makes(ExactMatchOnPadding) {
                true => is_all_right,
                false => record.iter().all(Answer::is_right),
            });
        }
        tally.answers.extend(record);
        Ok(())
    }

    fn finish(&self, Tally { mut answers, matches }: Tally) -> Result<Vec<Figure>> {
        let confidences = answers.iter().map(|answer| answer.confidence);
        let confidence = match self.makes(MovingAverage) {
            true => confidences.reduce(|average, it| 0.9 * average + 0.1 * it).unwrap_or(0.0),
            false => mean(confidences),
        };
        if self.makes(TiesByOrder) {
            answers.sort_by_key(|answer| -(answer.confidence * 10.0) as i64);
        } else {
            answers.sort_by_key(Answer::is_right);
            answers.sort_by(|a, b| b.confidence.total_cmp(&a.confidence));
        }
        let accuracy = |answers: &[Answer]| mean(answers.iter().map(Answer::is_right));
        let better =
            if self.makes(WrongDirection) { Better::WhenLower } else { Better::WhenHigher };
        let surer_half = &answers[..answers.len().div_ceil(2)];
        Ok(vec![
            Figure::new("top1", accuracy(&answers), better),
            Figure::new("top1_of_surer_half", accuracy(surer_half), Better::WhenHigher),
            Figure::new("macro_recall", self.macro_recall(&answers), Better::WhenHigher),
            Figure::new("exact_match", mean(matches.into_iter()), Better::WhenHigher),
            Figure::new("confidence", confidence, Better::WhenHigher),
        ])
    }
}

impl Accuracy {
    fn makes(&self, mistake: Mistake) -> bool {
        self.mistake == Some(mistake)
    }

    fn macro_recall(&self, answers: &[Answer]) -> f64 {
        let mut classes = BTreeMap::<i64, (f64, f64)>::new();
        for answer in answers {
            if self.makes(AbsentClassNan) {
                classes.entry(answer.class).or_default();
            }
            let (right, all) = classes.entry(answer.target).or_default();
            *right += f64::from(answer.is_right());
            *all += 1.0;
        }
        mean(classes.values().map(|(right, all)| right / all))
    }
}

/// 0 if there are no values.
fn mean<T: Into<f64>>(values: impl ExactSizeIterator<Item = T>) -> f64 {
    let count = values.len().max(1) as f64;
    values.map(Into::into).sum::<f64>() / count
}
