//! Recall at k: how often a sample's match is among the k embeddings of the set that are nearest to
//! its own, by cosine similarity.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Retrieval {
    /// Each `k` to report `recall_at_<k>` for.
    k: OneOrMany<usize>,
    /// The output or field that holds each sample's match. By default `output.positive`, if the
    /// model gives it; otherwise the other samples of the same class are the matches.
    positive: Option<String>,
}

impl Default for Retrieval {
    fn default() -> Self {
        Self { k: OneOrMany(vec![1, 10]), positive: None }
    }
}

/// Embeddings have a length of 1.
#[derive(Serialize, Deserialize)]
struct Record {
    embedding: Vec<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    positive: Option<Vec<f32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<i64>,
}

impl Metric for Retrieval {
    type Config = Self;
    type Record = Record;
    type Tally = Vec<Record>;

    fn open(mut config: Self, _data: &Description) -> Result<Self> {
        ensure!(
            !config.k.0.is_empty() && !config.k.0.contains(&0),
            key = "k",
            "it must be at least 1"
        );
        config.k.0.sort_unstable();
        config.k.0.dedup();
        Ok(config)
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Record>> {
        let output = batch.tensor("output")?;
        let positives = batch.tensor(self.positive.as_deref().unwrap_or("output.positive")).ok();
        ensure!(
            positives.is_none_or(|it| it.shape == output.shape),
            "the matches must have the shape of `output`"
        );
        let mut positives = positives.map(Tensor::each_row).transpose()?.into_iter().flatten();
        let classes =
            batch.tensor("target").ok().filter(|it| it.shape.len() == 1 && self.positive.is_none());
        let mut labels =
            classes.and_then(|it| it.values().ok()).unwrap_or_default().iter().copied();
        let records = output.each_row()?.map(|row| Record {
            embedding: unit(row),
            positive: positives.next().map(unit),
            label: labels.next().filter(|&it: &i64| it >= 0),
        });
        Ok(records.collect())
    }

    fn fold(&self, all: &mut Vec<Record>, record: Record) -> Result<()> {
        // Not in `records`, since a prediction needs no matches.
        if let (Some(name), None) = (&self.positive, &record.positive) {
            bail!(key = "positive", "`{name}` is neither an output of the model nor a field");
        }
        all.extend((record.positive.is_some() || record.label.is_some()).then_some(record));
        Ok(())
    }

    fn finish(&self, all: Vec<Record>) -> Result<Vec<Figure>> {
        let ranks = Vec::from_iter((0..all.len()).filter_map(|nth| rank_of_match(&all, nth)));
        let recall =
            |k| ranks.iter().filter(|&&ahead| ahead < k).count() as f64 / ranks.len() as f64;
        Ok(self
            .k
            .0
            .iter()
            .map(|&k| Figure::new(format!("recall_at_{k}"), recall(k), Better::WhenHigher))
            .collect())
    }
}

/// How many others are at least as near as a sample's best match, unless it has none. A tie counts
/// against it, so that embeddings which have collapsed do not look perfect.
fn rank_of_match(all: &[Record], nth: usize) -> Option<usize> {
    host::progress();
    let (own, mut best, mut others) = (&all[nth], None::<f32>, Vec::new());
    for (at, other) in all.iter().enumerate().filter(|&(at, _)| own.positive.is_some() || at != nth)
    {
        let similarity = dot(&own.embedding, other.positive.as_ref().unwrap_or(&other.embedding));
        match if own.positive.is_some() { at == nth } else { own.label == other.label } {
            true => best = Some(best.map_or(similarity, |best| best.max(similarity))),
            false => others.push(similarity),
        }
    }
    best.map(|best| others.iter().filter(|&&it| it >= best).count())
}

/// In lanes, which vectorise.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest), mut sums) =
        (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
    a.iter().zip(b).for_each(|(a, b)| sums = std::array::from_fn(|at| sums[at] + a[at] * b[at]));
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

/// Zeros for one that is not finite, since JSON has no NaN.
fn unit(row: &[f32]) -> Vec<f32> {
    let length = dot(row, row).sqrt();
    row.iter().map(|it| if length.is_normal() { it / length } else { 0.0 }).collect()
}

metric!(Retrieval);
