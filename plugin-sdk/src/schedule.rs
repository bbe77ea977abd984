//! What schedulers share: durations, warm-up, and decay to a minimum learning rate.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use trainer_core::Span;

use crate::{Decision, Group, Progress, Result, ensure};

/// The length of the linear warm-up, during which the learning rate is multiplied by
/// `(step + 1) / warmup`, with steps from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WarmUp(pub Span);

impl WarmUp {
    /// The given learning rates, times `(step + 1) / length` while the warm-up lasts.
    pub fn apply(self, progress: &Progress, rates: impl IntoIterator<Item = f64>) -> Decision {
        let length = self.0.steps(progress) as f64;
        let factor = ((progress.step as f64 + 1.0) / length).min(1.0);
        Decision::Rates(rates.into_iter().map(|rate| rate * factor).collect())
    }
}

/// The keys of a scheduler whose learning rate decays to `min_lr` after a warm-up, and stays there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Fall {
    /// The final learning rate.
    pub min_lr: f64,
    /// The length of the schedule, warm-up included. By default, the planned steps.
    pub length: Option<Span>,
    /// The length of the linear warm-up, during which the learning rate is multiplied by
    /// `(step + 1) / warmup`, with steps from 0.
    pub warmup: WarmUp,
}

impl Fall {
    /// Refuses a `min_lr` above the base learning rate, or a length of 0.
    pub fn check(&self, groups: &[Group]) -> Result<()> {
        check_min_lr(self.min_lr, groups)?;
        let empty = self.length.is_some_and(Span::is_zero);
        ensure!(!empty, key = "length", "the length must be above 0");
        Ok(())
    }

    /// `height` goes from 1 to 0 as the fraction of the decay that is done goes from 0 to 1.
    pub fn decide(
        &self,
        progress: &Progress,
        groups: &[Group],
        height: fn(f64) -> f64,
    ) -> Decision {
        let start = self.warmup.0.steps(progress);
        let end = self.length.map_or(progress.planned_steps, |length| length.steps(progress));
        let done = progress.step.saturating_sub(start) as f64;
        let height = height((done / end.saturating_sub(start).max(1) as f64).min(1.0));
        let rates = groups.iter().map(|group| self.min_lr + (group.rate - self.min_lr) * height);
        self.warmup.apply(progress, rates)
    }
}

/// Refuses a key `min_lr` that is negative, or above every group's learning rate.
pub fn check_min_lr(min_lr: f64, groups: &[Group]) -> Result<()> {
    let highest = groups.iter().map(|group| group.rate).fold(0.0, f64::max);
    let in_range = (0.0..=highest).contains(&min_lr);
    ensure!(
        in_range,
        key = "min_lr",
        "{min_lr} is not between 0 and the base learning rate, {highest}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse;
    use crate::testing::progress;

    #[test]
    fn spans_are_steps_or_epochs() {
        let spans = parse(r#"[10, "1 step", " 2epochs ", "0.5 epochs"]"#);
        assert_eq!(
            spans,
            Ok([Span::Steps(10), Span::Steps(1), Span::Epochs(2.), Span::Epochs(0.5)])
        );
        for bad in ["-1", "0.5", r#""0.5 steps""#, r#""-1 epochs""#, r#""inf epochs""#, r#""3""#] {
            assert!(parse::<Span>(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_span_is_over_after_its_steps() {
        for span in [Span::Steps(7), Span::Epochs(0.0), Span::Epochs(1.5), Span::Epochs(1.99)] {
            for now in (0..30).map(|step| progress(step, 7, 30)) {
                assert_eq!(span.is_over(&now), now.step >= span.steps(&now), "{span:?} {now:?}");
            }
        }
    }

    #[test]
    fn warm_up_reaches_the_base_learning_rate_on_its_last_step() {
        for (length, step, rate) in [(4, 0, 0.5), (4, 3, 2.0), (4, 9, 2.0), (0, 0, 2.0)] {
            let decision = WarmUp(Span::Steps(length)).apply(&progress(step, 5, 10), [2.0]);
            assert_eq!(decision, Decision::Rates(vec![rate]));
        }
    }
}
