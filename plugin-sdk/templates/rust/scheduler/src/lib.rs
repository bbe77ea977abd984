//! Lowers every learning rate after each evaluation whose `loss` is not a new best.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// What the learning rates are multiplied by each time, in (0, 1].
    factor: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { factor: 0.5 }
    }
}

/// All that changes during a run, so that a resumed run decides as this one would have.
#[derive(Serialize, Deserialize)]
struct State {
    best: Option<f64>,
    scale: f64,
}

struct Backoff {
    factor: f64,
    groups: Vec<Group>,
    state: State,
}

impl Scheduler for Backoff {
    type Config = Config;

    fn open(Config { factor }: Config, groups: Vec<Group>) -> Result<Self> {
        ensure!(factor > 0.0 && factor <= 1.0, key = "factor", "{factor} is not in (0, 1]");
        Ok(Self { factor, groups, state: State { best: None, scale: 1.0 } })
    }

    fn decide(&mut self, _progress: &Progress) -> Result<Decision> {
        let rates = self.groups.iter().map(|group| group.rate * self.state.scale);
        Ok(Decision::Rates(rates.collect()))
    }

    fn observe(&mut self, evaluation: &Evaluation) -> Result<()> {
        let loss = evaluation.figure("loss")?.value;
        if loss < self.state.best.unwrap_or(f64::INFINITY) {
            self.state.best = Some(loss);
        } else {
            self.state.scale *= self.factor;
        }
        Ok(())
    }

    fn save(&self) -> Result<Vec<u8>> {
        state::save(&self.state)
    }

    fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.state = state::restore(saved)?;
        Ok(())
    }
}

scheduler!(Backoff);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{config, evaluated, json, progress};

    use super::*;

    #[test]
    fn a_worse_loss_lowers_the_learning_rate_even_after_a_resume() -> Result<()> {
        let groups = vec![Group { name: "default".into(), rate: 0.1 }];
        let mut first = Backoff::open(config(&json!({}))?, groups.clone())?;
        first.observe(&evaluated(1.0))?;
        assert_eq!(first.decide(&progress(10, 10, 30))?, Decision::Rates(vec![0.1]));

        let mut resumed = Backoff::open(config(&json!({}))?, groups)?;
        resumed.restore(&first.save()?)?;
        resumed.observe(&evaluated(1.2))?;
        assert_eq!(resumed.decide(&progress(20, 10, 30))?, Decision::Rates(vec![0.05]));
        Ok(())
    }
}
