//! `model.moving_averages`: copies of parts of the model that follow them, as a teacher or a target
//! network does.

use schemars::JsonSchema;
use serde::Deserialize;
use trainer_control::{Decay, DecayCurve};
use trainer_core::{Result, Span, bail, ensure};
use trainer_graph::{MovingAverageSpec, below};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `of`, `copy` and `decay`")]
pub struct MovingAverage {
    /// The module or tensor that is followed, such as `"online.encoder"`; `""` is the whole model.
    of: String,
    /// The one that follows it. If the model has none of that name, it is made and saved.
    copy: String,
    /// After each step, `copy = decay * copy + (1 - decay) * of`.
    decay: f64,
    /// The decay goes from `decay` to this. By default it is constant.
    final_decay: Option<f64>,
    /// The way from one to the other: by default `cosine`, as in BYOL and DINO.
    schedule: Option<DecayCurve>,
    /// How long that takes, such as `"2 epochs"`. By default the whole run.
    over: Option<Span>,
}

impl MovingAverage {
    /// The tensors' prefix, with its dot, names a module too.
    pub(crate) fn spec(&self) -> MovingAverageSpec {
        let [of, copy] = [&self.of, &self.copy].map(|it| it.trim_end_matches('.').to_owned());
        MovingAverageSpec { of, copy }
    }

    pub(crate) fn decay(&self) -> Decay {
        Decay {
            first: self.decay,
            last: self.final_decay.unwrap_or(self.decay),
            curve: self.schedule.unwrap_or_default(),
            over: self.over,
        }
    }

    pub(crate) fn check_all(all: &[Self]) -> Result<()> {
        let specs = Vec::from_iter(all.iter().map(Self::spec));
        for (nth, (average, MovingAverageSpec { of, copy })) in all.iter().zip(&specs).enumerate() {
            let key = |name: &str| format!("model.moving_averages.{nth}.{name}");
            let Decay { first, last, .. } = average.decay();
            for (name, decay) in [("decay", first), ("final_decay", last)] {
                ensure!((0.0..=1.0).contains(&decay), key = &key(name), "must be 0 to 1");
            }
            ensure!(first.min(last) < 1.0, key = &key("decay"), "at 1 the copy would never move");
            ensure!(
                average.final_decay.is_some()
                    || average.schedule.is_none() && average.over.is_none(),
                key = &key("final_decay"),
                "`schedule` and `over` need a decay to end at"
            );
            ensure!(!copy.is_empty(), key = &key("copy"), "the copy needs a name");
            let is_name = copy != "__metadata__" && !copy.split('.').any(str::is_empty);
            ensure!(is_name, key = &key("copy"), "`{copy}` cannot be saved as a name");
            for (other, MovingAverageSpec { copy: outer, .. }) in specs.iter().enumerate() {
                if !outer.is_empty() && below(of, outer).is_some() {
                    bail!(
                        key = &key("of"),
                        "`{of}` is in the copy `{outer}`, and so is not trained"
                    );
                } else if !outer.is_empty() && other != nth && below(copy, outer).is_some() {
                    bail!(key = &key("copy"), "`{copy}` is in the copy `{outer}` already");
                }
            }
        }
        Ok(())
    }
}
