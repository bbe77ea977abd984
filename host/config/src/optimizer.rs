//! The `[optimizer]` table, with PyTorch's meanings and defaults.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use trainer_control::Freeze;
use trainer_core::{Group, Result, ensure};
use trainer_graph::{Method, OptimizerSpec};

use crate::groups::GroupTable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Sgd,
    Adam,
    Adamw,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Optimizer {
    /// The algorithm.
    kind: Kind,
    /// The learning rate.
    #[serde(default = "default_rate")]
    pub lr: f64,
    /// By default 0, and 0.01 for `adamw`.
    weight_decay: Option<f64>,
    /// For `sgd`.
    #[schemars(extend("default" = 0.0))]
    momentum: Option<f64>,
    /// For `sgd`: dampening for momentum.
    #[schemars(extend("default" = 0.0))]
    dampening: Option<f64>,
    /// For `sgd`: enables Nesterov momentum.
    #[schemars(extend("default" = false))]
    nesterov: Option<bool>,
    /// For `adam` and `adamw`: the decay rates of the two moments.
    #[schemars(extend("default" = BETAS))]
    betas: Option<[f64; 2]>,
    /// For `adam` and `adamw`: added to the denominator.
    #[schemars(extend("default" = EPS))]
    eps: Option<f64>,
    /// Clips the gradient norm, as `clip_grad_norm_` does.
    clip_norm: Option<f64>,
    /// Clips gradient values, as `clip_grad_value_` does.
    clip_value: Option<f64>,
    /// Keeps an exponential moving average of the parameters, which is evaluated and saved.
    ema_decay: Option<f64>,
    /// Parameter groups with their own learning rate or weight decay, or that are frozen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupTable>,
}

const BETAS: [f64; 2] = [0.9, 0.999];
const EPS: f64 = 1e-8;

fn default_rate() -> f64 {
    1e-3
}

impl Optimizer {
    pub fn spec(&self) -> OptimizerSpec {
        let decoupled = self.kind == Kind::Adamw;
        OptimizerSpec {
            method: match self.kind {
                Kind::Sgd => Method::Sgd {
                    momentum: self.momentum.unwrap_or(0.0),
                    dampening: self.dampening.unwrap_or(0.0),
                    nesterov: self.nesterov.unwrap_or(false),
                },
                Kind::Adam | Kind::Adamw => Method::Adam {
                    betas: self.betas.unwrap_or(BETAS),
                    eps: self.eps.unwrap_or(EPS),
                    decoupled,
                },
            },
            weight_decay: self.weight_decay.unwrap_or(if decoupled { 0.01 } else { 0.0 }),
            clip_norm: self.clip_norm,
            clip_value: self.clip_value,
        }
    }

    /// Each group and when it is frozen, starting with the one that has all other parameters.
    pub fn all_groups(&self) -> (Vec<Group>, Vec<Freeze>) {
        let given = self.groups.iter().zip(1..).map(|(table, number)| {
            let name = table.name.clone().unwrap_or_else(|| format!("group {number}"));
            (Group { name, rate: table.lr.unwrap_or(self.lr) }, table.freeze())
        });
        let rest = (Group { name: "default".into(), rate: self.lr }, Freeze::default());
        [rest].into_iter().chain(given).unzip()
    }

    /// How far the average moves toward the parameters at each step.
    pub fn average_momentum(&self) -> Option<f32> {
        self.ema_decay.map(|decay| (1.0 - decay) as f32)
    }

    /// Checks the values, and fills in the defaults.
    pub(crate) fn settle(&mut self) -> Result<()> {
        let spec = self.spec();
        self.weight_decay = Some(spec.weight_decay);
        not_negative([("lr", self.lr), ("weight_decay", spec.weight_decay)])?;
        for (key, bound) in [("clip_norm", self.clip_norm), ("clip_value", self.clip_value)] {
            ensure!(bound.is_none_or(|bound| bound > 0.0), key = &dotted(key), "must be above 0");
        }
        let is_decay = self.ema_decay.is_none_or(|decay| (0.0..1.0).contains(&decay));
        ensure!(is_decay, key = &dotted("ema_decay"), "must be at least 0 and below 1");
        for (nth, group) in self.groups.iter().enumerate() {
            group.check(&dotted(&format!("groups.{nth}")))?;
            for (key, value) in [("lr", group.lr), ("weight_decay", group.weight_decay)] {
                not_negative([(&format!("groups.{nth}.{key}"), value.unwrap_or_default())])?;
            }
        }
        match spec.method {
            Method::Sgd { momentum, dampening, nesterov } => {
                only_for(
                    "adam and adamw",
                    [("betas", self.betas.is_some()), ("eps", self.eps.is_some())],
                )?;
                not_negative([("momentum", momentum), ("dampening", dampening)])?;
                let allowed = !nesterov || (momentum > 0.0 && dampening == 0.0);
                ensure!(allowed, key = &dotted("nesterov"), "needs a momentum, and no dampening");
                (self.momentum, self.dampening, self.nesterov) =
                    (Some(momentum), Some(dampening), Some(nesterov));
            }
            Method::Adam { betas, eps, .. } => {
                let given =
                    [self.momentum.is_some(), self.dampening.is_some(), self.nesterov.is_some()];
                only_for("sgd", ["momentum", "dampening", "nesterov"].into_iter().zip(given))?;
                not_negative([("eps", eps)])?;
                let allowed = betas.iter().all(|beta| (0.0..1.0).contains(beta));
                ensure!(allowed, key = &dotted("betas"), "each must be at least 0 and below 1");
                (self.betas, self.eps) = (Some(betas), Some(eps));
            }
        }
        Ok(())
    }
}

fn dotted(key: &str) -> String {
    format!("optimizer.{key}")
}

fn not_negative<const N: usize>(values: [(&str, f64); N]) -> Result<()> {
    for (key, value) in values {
        ensure!(
            value.is_finite() && value >= 0.0,
            key = &dotted(key),
            "must be 0 or more, not {value}"
        );
    }
    Ok(())
}

fn only_for<'a>(kinds: &str, keys: impl IntoIterator<Item = (&'a str, bool)>) -> Result<()> {
    for (key, is_given) in keys {
        ensure!(!is_given, key = &dotted(key), "is a setting of {kinds} only");
    }
    Ok(())
}
