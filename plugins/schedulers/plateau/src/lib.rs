//! PyTorch's `ReduceLROnPlateau`, and early stopping.

use trainer_sdk::prelude::*;
use trainer_sdk::schedule::check_min_lr;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The evaluation metric to monitor. The metric itself says whether higher is better.
    metric: String,
    /// The factor of each drop, above 0 and at most 1.
    factor: f64,
    /// The number of evaluations without a new best that pass before a drop.
    patience: u64,
    /// The relative margin by which the metric must beat its best value.
    threshold: f64,
    /// The number of evaluations after a drop that do not count towards `patience`.
    cooldown: u64,
    /// The minimum learning rate.
    min_lr: f64,
    /// The number of evaluations without a new best that end the run; with `factor = 1` this is
    /// plain early stopping. By default, it never stops.
    stop_after: Option<u64>,
    warmup: WarmUp,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            metric: "loss".into(),
            factor: 0.1,
            patience: 10,
            threshold: 1e-4,
            cooldown: 0,
            min_lr: 0.0,
            stop_after: None,
            warmup: WarmUp::default(),
        }
    }
}

/// The counts are of evaluations.
#[derive(Default, Serialize, Deserialize)]
struct History {
    /// Negated if higher is better.
    lowest: Option<f64>,
    since_best: u64,
    /// Those of `since_best` that count toward the next drop.
    waited: u64,
    cooling: u64,
    drops: u64,
}

struct Plateau {
    config: Config,
    groups: Vec<Group>,
    history: History,
}

impl Scheduler for Plateau {
    type Config = Config;

    fn open(config: Config, groups: Vec<Group>) -> Result<Self> {
        let Config { factor, threshold, min_lr, stop_after, .. } = config;
        ensure!(factor > 0.0 && factor <= 1.0, key = "factor", "{factor} is not in (0, 1]");
        ensure!((0.0..1.0).contains(&threshold), key = "threshold", "{threshold} is not in [0, 1)");
        ensure!(stop_after != Some(0), key = "stop_after", "it must be at least 1, or left out");
        check_min_lr(min_lr, &groups)?;
        Ok(Self { config, groups, history: History::default() })
    }

    fn decide(&mut self, progress: &Progress) -> Result<Decision> {
        let Config { factor, min_lr, stop_after, warmup, .. } = self.config;
        if stop_after.is_some_and(|most| self.history.since_best >= most) {
            return Ok(Decision::Stop);
        }
        let factor = factor.powf(self.history.drops as f64);
        let rates = self.groups.iter().map(|it| (it.rate * factor).max(min_lr.min(it.rate)));
        Ok(warmup.apply(progress, rates))
    }

    fn observe(&mut self, evaluation: &Evaluation) -> Result<()> {
        let (Config { metric, patience, threshold, cooldown, .. }, history) =
            (&self.config, &mut self.history);
        let figures: Vec<_> = evaluation.figures.iter().map(|it| (it.name.clone(), it)).collect();
        let figure = find(&figures, metric).map_err(|it| Error::config("metric", it.message))?;
        let value = if figure.better == Better::WhenLower { figure.value } else { -figure.value };

        let beats = |lowest: f64| value < lowest - lowest.abs() * threshold;
        if value.is_finite() && history.lowest.is_none_or(beats) {
            (history.lowest, history.since_best, history.waited) = (Some(value), 0, 0);
        } else {
            (history.since_best, history.waited) = (history.since_best + 1, history.waited + 1);
        }
        if self.config.stop_after == Some(history.since_best) {
            let count = history.since_best;
            host::info(format!("stopping early: {count} evaluations without a better `{metric}`"));
        }
        if history.cooling > 0 {
            (history.cooling, history.waited) = (history.cooling - 1, 0);
        } else if history.waited > *patience {
            (history.drops, history.cooling, history.waited) = (history.drops + 1, *cooldown, 0);
        }
        Ok(())
    }

    fn save(&self) -> Result<Vec<u8>> {
        state::save(&self.history)
    }

    fn restore(&mut self, state: &[u8]) -> Result<()> {
        state::restore(state).map(|history| self.history = history)
    }
}

scheduler!(Plateau);
