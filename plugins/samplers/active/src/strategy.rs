//! How unsure a model is.

use trainer_sdk::prelude::*;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    #[default]
    Margin,
    Entropy,
    LeastConfident,
    Random,
}

impl Strategy {
    /// The uncertainty of a row of logits.
    pub fn uncertainty(self, scores: &[f32]) -> f32 {
        let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f32 = scores.iter().map(|score| (score - largest).exp()).sum();
        let mut probabilities: Vec<_> =
            scores.iter().map(|score| (score - largest).exp() / total).collect();
        probabilities.sort_by(|a, b| b.total_cmp(a));
        match self {
            Self::Margin => 1.0 - (probabilities[0] - probabilities[1]),
            Self::Entropy => {
                -probabilities.iter().filter(|&&it| it > 0.0).map(|it| it * it.ln()).sum::<f32>()
            }
            Self::LeastConfident | Self::Random => 1.0 - probabilities[0],
        }
    }
}

/// Leaves the most uncertain first.
pub fn keep_most_uncertain<Id: Ord>(scored: &mut Vec<(f32, Id)>, count: usize) {
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    scored.truncate(count);
}
