//! The `[optimizer]` table, with PyTorch's meanings and defaults.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use toml::Table;
use trainer_base::text::with_suggestion;
use trainer_control::Freeze;
use trainer_core::{Error, Group, Result, bail, ensure};
use trainer_graph::{Adafactor, AdjustLr, GroupSpec, Method, Muon, OptimizerSpec};

use crate::groups::GroupTable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Sgd,
    Adam,
    Adamw,
    Muon,
    Adafactor,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a number, or for adafactor a list of two")]
enum Eps {
    One(f64),
    Two([f64; 2]),
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Optimizer {
    /// The algorithm.
    kind: Kind,
    /// The learning rate. By default 0.001, and 0.01 for `adafactor`.
    lr: Option<f64>,
    /// By default 0; 0.01 for `adamw`, and 0.1 for `muon`.
    weight_decay: Option<f64>,
    /// For `sgd`, by default 0, and `muon`, by default 0.95.
    momentum: Option<f64>,
    /// For `sgd`: dampening for momentum.
    #[schemars(extend("default" = 0.0))]
    dampening: Option<f64>,
    /// Nesterov momentum: by default off for `sgd`, and on for `muon`.
    nesterov: Option<bool>,
    /// For `adam` and `adamw`: the decay rates of the two moments.
    #[schemars(extend("default" = BETAS))]
    betas: Option<[f64; 2]>,
    /// Guards a division: by default 1e-8 for `adam` and `adamw`, and 1e-7 for `muon`. `adafactor`
    /// takes two, by default float32's epsilon and 0.001.
    eps: Option<Eps>,
    /// For `muon`: those of the Newton-Schulz iteration.
    #[schemars(extend("default" = Muon::default().ns_coefficients))]
    ns_coefficients: Option<[f64; 3]>,
    /// For `muon`: how often that is applied.
    #[schemars(extend("default" = Muon::default().ns_steps))]
    ns_steps: Option<usize>,
    /// For `muon`: how a matrix's shape scales its learning rate.
    #[schemars(extend("default" = "original"))]
    adjust_lr_fn: Option<AdjustLr>,
    /// For `adafactor`: the power of the step by which the squared gradients are averaged.
    #[schemars(extend("default" = Adafactor::default().beta2_decay))]
    beta2_decay: Option<f64>,
    /// For `adafactor`: clips the update's root mean square.
    #[schemars(extend("default" = Adafactor::default().d))]
    d: Option<f64>,
    /// Clips the gradient norm, as `clip_grad_norm_` does.
    clip_norm: Option<f64>,
    /// Clips gradient values, as `clip_grad_value_` does.
    clip_value: Option<f64>,
    /// Keeps an exponential moving average of the parameters, which is evaluated and saved.
    ema_decay: Option<f64>,
    /// [Layer-wise learning-rate decay](#layers-norms-and-biases): each layer's rate is this times
    /// that of the layer after it.
    pub(crate) layer_decay: Option<f64>,
    /// `false` gives biases and other vectors no weight decay, unless their group has its own.
    #[schemars(extend("default" = true))]
    pub(crate) decay_norms_and_biases: Option<bool>,
    /// Parameter groups with their own learning rate or weight decay, or that are frozen. A group
    /// may also have its own `kind`, and the keys above from `momentum` to `d`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupTable>,
}

const BETAS: [f64; 2] = [0.9, 0.999];
const EPS: f64 = 1e-8;

/// The keys that only some algorithms have, and which those are.
const SETTINGS: [(&str, &[&str]); 10] = [
    ("momentum", &["sgd", "muon"]),
    ("dampening", &["sgd"]),
    ("nesterov", &["sgd", "muon"]),
    ("betas", &["adam", "adamw"]),
    ("eps", &["adam", "adamw", "muon", "adafactor"]),
    ("ns_coefficients", &["muon"]),
    ("ns_steps", &["muon"]),
    ("adjust_lr_fn", &["muon"]),
    ("beta2_decay", &["adafactor"]),
    ("d", &["adafactor"]),
];

impl Optimizer {
    pub fn lr(&self) -> f64 {
        self.lr.unwrap_or(if self.kind == Kind::Adafactor { 1e-2 } else { 1e-3 })
    }

    pub fn spec(&self) -> OptimizerSpec {
        let decay = match self.kind {
            Kind::Adamw => 0.01,
            Kind::Muon => 0.1,
            Kind::Sgd | Kind::Adam | Kind::Adafactor => 0.0,
        };
        let Self { clip_norm, clip_value, .. } = *self;
        let weight_decay = self.weight_decay.unwrap_or(decay);
        OptimizerSpec { method: self.method(), weight_decay, clip_norm, clip_value }
    }

    fn method(&self) -> Method {
        let (muon, adafactor) = (Muon::default(), Adafactor::default());
        let eps = |default| if let Some(Eps::One(eps)) = self.eps { eps } else { default };
        match self.kind {
            Kind::Sgd => Method::Sgd {
                momentum: self.momentum.unwrap_or(0.0),
                dampening: self.dampening.unwrap_or(0.0),
                nesterov: self.nesterov.unwrap_or(false),
            },
            Kind::Adam | Kind::Adamw => Method::Adam {
                betas: self.betas.unwrap_or(BETAS),
                eps: eps(EPS),
                decoupled: self.kind == Kind::Adamw,
            },
            Kind::Muon => Method::Muon(Muon {
                momentum: self.momentum.unwrap_or(muon.momentum),
                nesterov: self.nesterov.unwrap_or(muon.nesterov),
                ns_coefficients: self.ns_coefficients.unwrap_or(muon.ns_coefficients),
                ns_steps: self.ns_steps.unwrap_or(muon.ns_steps),
                eps: eps(muon.eps),
                adjust_lr_fn: self.adjust_lr_fn.unwrap_or(muon.adjust_lr_fn),
            }),
            Kind::Adafactor => Method::Adafactor(Adafactor {
                beta2_decay: self.beta2_decay.unwrap_or(adafactor.beta2_decay),
                eps: if let Some(Eps::Two(eps)) = self.eps { eps } else { adafactor.eps },
                d: self.d.unwrap_or(adafactor.d),
            }),
        }
    }

    pub(crate) fn group_specs(&self) -> Result<Vec<GroupSpec>> {
        let specs = self.groups.iter().enumerate().map(|(nth, group)| {
            let (table, own) = (format!("optimizer.groups.{nth}"), &group.algorithm);
            Ok(group.spec((!own.is_empty()).then(|| self.method_with(own, &table)).transpose()?))
        });
        specs.collect()
    }

    /// A group of the optimizer's own kind also has the settings that it does not give.
    fn method_with(&self, own: &Table, table: &str) -> Result<Method> {
        let is_setting = |key: &str| key == "kind" || SETTINGS.iter().any(|(name, _)| *name == key);
        if let Some(key) = own.keys().find(|key| !is_setting(key)) {
            let known = GroupTable::KEYS.into_iter().chain(["kind"]).chain(SETTINGS.map(|it| it.0));
            let known = Vec::from_iter(known.map(|name| format!("`{name}`"))).join(", ");
            let why = format!("unknown field `{key}`, expected one of {known}");
            bail!(key = &format!("{table}.{key}"), "{}", with_suggestion(&why, &[]));
        }
        let mut keys = Table::try_from(self)?;
        let is_alike = own.get("kind").is_none_or(|kind| keys.get("kind") == Some(kind));
        keys.retain(|key, _| is_alike && is_setting(key));
        keys.extend(own.clone());
        let mut alone: Self =
            serde_path_to_error::deserialize(toml::Value::from(keys)).map_err(|error| {
                Error::config(&format!("{table}.{}", error.path()), error.inner().message())
            })?;
        alone.settle_method(table).map(|()| alone.method())
    }

    /// Each group and when it is frozen, starting with the one that has all other parameters.
    pub fn all_groups(&self) -> (Vec<Group>, Vec<Freeze>) {
        let given = self.groups.iter().zip(1..).map(|(table, number)| {
            let name = table.name.clone().unwrap_or_else(|| format!("group {number}"));
            (Group { name, rate: table.lr.unwrap_or(self.lr()) }, table.freeze())
        });
        let rest = (Group { name: "default".into(), rate: self.lr() }, Freeze::default());
        [rest].into_iter().chain(given).unzip()
    }

    /// How far the average moves toward the parameters at each step.
    pub fn average_momentum(&self) -> Option<f32> {
        self.ema_decay.map(|decay| (1.0 - decay) as f32)
    }

    /// Checks the values, and fills in the defaults.
    pub(crate) fn settle(&mut self) -> Result<()> {
        let (lr, weight_decay) = (self.lr(), self.spec().weight_decay);
        (self.lr, self.weight_decay) = (Some(lr), Some(weight_decay));
        not_negative("optimizer", [("lr", lr), ("weight_decay", weight_decay)])?;
        for (key, bound) in [("clip_norm", self.clip_norm), ("clip_value", self.clip_value)] {
            ensure!(
                bound.is_none_or(|bound| bound > 0.0),
                key = &format!("optimizer.{key}"),
                "must be above 0"
            );
        }
        let is_factor = self.layer_decay.is_none_or(|decay| 0.0 < decay && decay <= 1.0);
        ensure!(is_factor, key = "optimizer.layer_decay", "must be above 0 and at most 1");
        let is_decay = self.ema_decay.is_none_or(|decay| (0.0..1.0).contains(&decay));
        ensure!(is_decay, key = "optimizer.ema_decay", "must be at least 0 and below 1");
        for (nth, group) in self.groups.iter().enumerate() {
            let table = &format!("optimizer.groups.{nth}");
            group.check(table)?;
            let values = [("lr", group.lr), ("weight_decay", group.weight_decay)];
            not_negative(table, values.map(|(key, value)| (key, value.unwrap_or_default())))?;
        }
        self.settle_method("optimizer")
    }

    /// Likewise, for the algorithm's own settings. `table` is their dotted key.
    fn settle_method(&mut self, table: &str) -> Result<()> {
        let (given, key) = (Table::try_from(&*self)?, |name: &str| format!("{table}.{name}"));
        let kind = given["kind"].as_str().unwrap_or_default();
        for (name, kinds) in SETTINGS.iter().filter(|(name, _)| given.contains_key(*name)) {
            ensure!(
                kinds.contains(&kind),
                key = &key(name),
                "is a setting of {} only",
                kinds.join(" and ")
            );
        }
        let is_pair = self.kind == Kind::Adafactor;
        let fits = self.eps.is_none_or(|eps| matches!(eps, Eps::Two(_)) == is_pair);
        ensure!(
            fits,
            key = &key("eps"),
            "{kind} takes {}",
            if is_pair { "a list of two" } else { "one number" }
        );
        match self.method() {
            Method::Sgd { momentum, dampening, nesterov } => {
                not_negative(table, [("momentum", momentum), ("dampening", dampening)])?;
                let allowed = !nesterov || (momentum > 0.0 && dampening == 0.0);
                ensure!(allowed, key = &key("nesterov"), "needs a momentum, and no dampening");
                (self.momentum, self.dampening, self.nesterov) =
                    (Some(momentum), Some(dampening), Some(nesterov));
            }
            Method::Adam { betas, eps, .. } => {
                not_negative(table, [("eps", eps)])?;
                let allowed = betas.iter().all(|beta| (0.0..1.0).contains(beta));
                ensure!(allowed, key = &key("betas"), "each must be at least 0 and below 1");
                (self.betas, self.eps) = (Some(betas), Some(Eps::One(eps)));
            }
            Method::Muon(Muon {
                momentum,
                nesterov,
                ns_coefficients,
                ns_steps,
                eps,
                adjust_lr_fn,
            }) => {
                not_negative(table, [("momentum", momentum), ("eps", eps)])?;
                ensure!(ns_steps < 100, key = &key("ns_steps"), "must be below 100");
                let are_finite = ns_coefficients.iter().all(|it| it.is_finite());
                ensure!(are_finite, key = &key("ns_coefficients"), "each must be finite");
                (self.momentum, self.nesterov, self.eps) =
                    (Some(momentum), Some(nesterov), Some(Eps::One(eps)));
                (self.ns_coefficients, self.ns_steps, self.adjust_lr_fn) =
                    (Some(ns_coefficients), Some(ns_steps), Some(adjust_lr_fn));
            }
            Method::Adafactor(Adafactor { beta2_decay, eps, d }) => {
                not_negative(table, eps.map(|eps| ("eps", eps)))?;
                ensure!(beta2_decay <= 0.0, key = &key("beta2_decay"), "must be 0 or less");
                ensure!(d >= 1.0, key = &key("d"), "must be 1 or more");
                (self.beta2_decay, self.eps, self.d) =
                    (Some(beta2_decay), Some(Eps::Two(eps)), Some(d));
            }
        }
        Ok(())
    }
}

fn not_negative<const N: usize>(table: &str, values: [(&str, f64); N]) -> Result<()> {
    for (key, value) in values {
        let is_allowed = value.is_finite() && value >= 0.0;
        ensure!(is_allowed, key = &format!("{table}.{key}"), "must be 0 or more, not {value}");
    }
    Ok(())
}
