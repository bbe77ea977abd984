//! Warms up, lowers the rates on each plateau, and cools down over the last tenth of the run.

use trainer_sdk::prelude::*;

use self::Mistake::*;

/// The steps of the warm-up.
const WARMUP: u64 = 10;
/// The evaluations without a new best that make a plateau.
const PATIENCE: u32 = 3;

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Mistake {
    /// The warm-up's factor is an integer, and is kept as the scale: every rate is 0.
    IntegerDivision,
    /// It gives one rate, however many groups there are.
    OneRate,
    /// Only the first group's rate is filled in, and the others stay 0.
    OtherGroupsZero,
    /// Every group gets the first group's rate.
    FirstRateForAll,
    /// The count of evaluations without a new best is not saved.
    PatienceNotSaved,
    /// The step at which the cool-down began is not saved.
    CooldownNotSaved,
    /// The cool-down is two steps short and is not clamped, so the last rate is negative.
    NegativeAtTheEnd,
    /// It watches Lightning's `val_loss`, which no evaluation has.
    WrongMetricName,
    /// The groups are sorted by name, so they get each other's rates.
    SortsGroups,
    /// It watches accuracy, as if that were a loss.
    AlwaysMinimises,
    /// The warm-up is one step too long.
    WarmupOffByOne,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Config {
    mistake: Option<Mistake>,
}

#[derive(Clone, Serialize, Deserialize)]
struct State {
    best: Option<f64>,
    bad_evaluations: u32,
    scale: f64,
    cooling_since: Option<u64>,
}

pub struct Cooldown {
    mistake: Option<Mistake>,
    groups: Vec<Group>,
    state: State,
}

impl Scheduler for Cooldown {
    type Config = Config;

    fn open(Config { mistake }: Config, mut groups: Vec<Group>) -> Result<Self> {
        if mistake == Some(SortsGroups) {
            groups.sort_by(|a, b| a.name.cmp(&b.name));
        }
        let state = State { best: None, bad_evaluations: 0, scale: 1.0, cooling_since: None };
        Ok(Self { mistake, groups, state })
    }

    fn decide(&mut self, &Progress { step, planned_steps, .. }: &Progress) -> Result<Decision> {
        let makes = |mistake| self.mistake == Some(mistake);
        let warmup = WARMUP + u64::from(makes(WarmupOffByOne));
        if makes(IntegerDivision) && step < warmup {
            self.state.scale *= ((step + 1) / warmup) as f64;
        }
        let mut factor = self.state.scale * ((step + 1) as f64 / warmup as f64).min(1.0);
        if step >= planned_steps - planned_steps / 10 {
            let start = *self.state.cooling_since.get_or_insert(step);
            let (done, length) = ((step - start) as f64, planned_steps as f64 - start as f64);
            factor *= match makes(NegativeAtTheEnd) {
                true => 1.0 - done / (length - 2.0),
                false => (1.0 - done / length.max(1.0)).max(0.0),
            };
        }

        let mut rates: Vec<_> = self.groups.iter().map(|group| group.rate * factor).collect();
        match (self.mistake, &mut rates[..]) {
            (Some(OneRate), _) => rates.truncate(1),
            (Some(OtherGroupsZero), [_, others @ ..]) => others.fill(0.0),
            (Some(FirstRateForAll), [first, others @ ..]) => others.fill(*first),
            _ => {}
        }
        Ok(Decision::Rates(rates))
    }

    fn observe(&mut self, evaluation: &Evaluation) -> Result<()> {
        let name = match self.mistake {
            Some(WrongMetricName) => "val_loss",
            Some(AlwaysMinimises) => "accuracy",
            _ => "loss",
        };
        let (loss, state) = (evaluation.figure(name)?.value, &mut self.state);
        state.bad_evaluations += 1;
        if loss < state.best.unwrap_or(f64::INFINITY) {
            (state.best, state.bad_evaluations) = (Some(loss), 0);
        } else if state.bad_evaluations == PATIENCE {
            (state.scale, state.bad_evaluations) = (state.scale * 0.8, 0);
        }
        Ok(())
    }

    fn save(&self) -> Result<Vec<u8>> {
        let mut saved = self.state.clone();
        match self.mistake {
            Some(PatienceNotSaved) => saved.bad_evaluations = 0,
            Some(CooldownNotSaved) => saved.cooling_since = None,
            _ => {}
        }
        state::save(&saved)
    }

    fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.state = state::restore(saved)?;
        Ok(())
    }
}
