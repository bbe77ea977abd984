//! `torch.nn.CTCLoss` on the log-softmax of `output`, with the blank last and `reduction="mean"`.

use trainer_sdk::prelude::*;
use trainer_sdk::sequences::{Sequence, characters, sequences};

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// Counts a sample with too few frames for its text as 0. Otherwise it is a bad sample.
    #[serde(default)]
    zero_infinity: bool,
}

struct Ctc {
    zero_infinity: bool,
    blank: usize,
}

impl SandboxLoss for Ctc {
    type Config = Config;

    fn open(Config { zero_infinity }: Config, data: &Description) -> Result<Self> {
        Ok(Self { zero_infinity, blank: characters(data)?.len() })
    }

    fn compute(&self, batch: &Batch, want_gradients: bool) -> Result<LossValue> {
        let output = batch.tensor("output")?;
        let (mut losses, mut gradient) = (vec![0.0; batch.size], vec![0.0; output.count()]);
        let each = (output.count() / batch.size).max(1);
        let samples = sequences(batch, self.blank)?
            .into_iter()
            .zip(&mut losses)
            .zip(gradient.chunks_mut(each));
        for ((Sequence { scores, target }, loss), gradient) in samples {
            let Some(target) = target else { bail!("the samples have no `target`") };
            let frames = scores.len() / (self.blank + 1);
            // A repeated character needs a blank between.
            let needed = target.len() + target.windows(2).filter(|pair| pair[0] == pair[1]).count();
            if frames > 0 && frames >= needed {
                *loss = Lattice::new(scores, &target, self.blank)
                    .loss(want_gradients.then_some(gradient));
            } else if frames > 0 && !self.zero_infinity {
                bail!(
                    "its text needs {needed} frames, and it has {frames}; make it wider, or set zero_infinity = true"
                );
            }
            host::progress();
        }
        let mut value = LossValue::default()
            .total("loss", losses.iter().sum())
            .total("count", batch.size as f32);
        if want_gradients {
            value = value.gradient("loss", "output", Tensor::new(&*output.shape, gradient)?);
        }
        Ok(value.per_sample("sample_loss", Tensor::vector(losses)))
    }
}

sandbox_loss!(Ctc);

/// Every way to spell a target over the frames. Its states are the characters, with a blank before,
/// between and after them. All probabilities are logarithms.
struct Lattice<'a> {
    scores: &'a [f32],
    classes: usize,
    /// For each frame, what turns its scores into log-probabilities.
    norms: Vec<f64>,
    states: Vec<usize>,
}

fn log_sum(terms: impl Iterator<Item = f64> + Clone) -> f64 {
    let largest = terms.clone().fold(f64::NEG_INFINITY, f64::max);
    if largest.is_infinite() {
        largest
    } else {
        largest + terms.map(|term| (term - largest).exp()).sum::<f64>().ln()
    }
}

impl<'a> Lattice<'a> {
    fn new(scores: &'a [f32], target: &[usize], blank: usize) -> Self {
        let norms = scores
            .chunks(blank + 1)
            .map(|frame| log_sum(frame.iter().copied().map(f64::from)))
            .collect();
        let states = target.iter().flat_map(|&class| [blank, class]).chain([blank]).collect();
        Self { scores, classes: blank + 1, norms, states }
    }

    fn log_prob(&self, frame: usize, class: usize) -> f64 {
        f64::from(self.scores[frame * self.classes + class]) - self.norms[frame]
    }

    /// For each of `frames` in turn and each of `states`: the paths that come from the start and
    /// end there, with that frame counted.
    fn sweep(&self, frames: impl Iterator<Item = usize>, states: &[usize]) -> Vec<Vec<f64>> {
        let mut rows: Vec<Vec<f64>> = Vec::new();
        for frame in frames {
            let arriving = |at: usize| {
                let Some(before) = rows.last() else {
                    return if at < 2 { 0.0 } else { f64::NEG_INFINITY };
                };
                let may_skip = at >= 2 && states[at] != states[at - 2];
                log_sum(before[at.saturating_sub(1 + usize::from(may_skip))..=at].iter().copied())
            };
            rows.push(
                (0..states.len())
                    .map(|at| arriving(at) + self.log_prob(frame, states[at]))
                    .collect(),
            );
        }
        rows
    }

    /// The loss for each character of the target, and its gradient with respect to the scores.
    fn loss(&self, gradient: Option<&mut [f32]>) -> f32 {
        let (frames, share) = (self.norms.len(), 1.0 / (self.states.len() / 2).max(1) as f64);
        let forward = self.sweep(0..frames, &self.states);
        let total = log_sum(forward[frames - 1].iter().rev().take(2).copied());
        if let Some(gradient) = gradient {
            let backward = self
                .sweep((0..frames).rev(), &self.states.iter().rev().copied().collect::<Vec<_>>());
            for (frame, gradient) in gradient.chunks_mut(self.classes).take(frames).enumerate() {
                let mut grads: Vec<_> =
                    (0..self.classes).map(|class| self.log_prob(frame, class).exp()).collect();
                let both_ways =
                    forward[frame].iter().zip(backward[frames - 1 - frame].iter().rev());
                for (&class, (to, from)) in self.states.iter().zip(both_ways) {
                    grads[class] -= (to + from - self.log_prob(frame, class) - total).exp();
                }
                gradient
                    .iter_mut()
                    .zip(grads)
                    .for_each(|(into, grad)| *into = (share * grad) as f32);
            }
        }
        (-share * total) as f32
    }
}
