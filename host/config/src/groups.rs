//! `[[optimizer.groups]]`: parameters that have their own learning rate or weight decay, or are
//! frozen for a time.

use std::slice;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use trainer_base::text::nearest;
use trainer_control::Freeze;
use trainer_core::graph::VariableKind;
use trainer_core::{Result, Span, bail, ensure};
use trainer_graph::{GroupSpec, Layout, LayoutSpec, Method, OptimizerSpec, Role, matches_any};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GroupTable {
    /// The name that schedulers see. By default `group N`.
    pub name: Option<String>,
    /// Full parameter names, where `*` matches any text and `?` one character: `["layer4.*",
    /// "*.bias"]`.
    parameters: Vec<String>,
    /// By default the optimizer's.
    pub lr: Option<f64>,
    /// By default the optimizer's.
    pub weight_decay: Option<f64>,
    /// Freezes the group for the whole run.
    #[serde(default)]
    frozen: bool,
    /// The group starts to train after this span, such as `"2 epochs"`.
    frozen_until: Option<Span>,
    /// The group stops training after this span.
    frozen_after: Option<Span>,
    /// `kind`, and an algorithm's settings, in place of the optimizer's.
    #[serde(flatten)]
    #[schemars(skip)]
    pub(crate) algorithm: toml::Table,
}

impl GroupTable {
    pub(crate) const KEYS: [&str; 7] =
        ["name", "parameters", "lr", "weight_decay", "frozen", "frozen_until", "frozen_after"];

    pub(crate) fn spec(&self, method: Option<Method>) -> GroupSpec {
        let Self { weight_decay, frozen: is_frozen, .. } = *self;
        GroupSpec { patterns: self.parameters.clone(), weight_decay, method, is_frozen }
    }

    pub fn freeze(&self) -> Freeze {
        let after = self.frozen.then(Span::default).or(self.frozen_after);
        Freeze { until: self.frozen_until.unwrap_or_default(), after }
    }

    /// `key` is the table's own.
    pub(crate) fn check(&self, key: &str) -> Result<()> {
        ensure!(
            !self.parameters.is_empty(),
            key = &format!("{key}.parameters"),
            "the list is empty"
        );
        let has_stages = self.frozen_until.or(self.frozen_after).is_some();
        let why = "it applies to the whole run, so it cannot be combined with `frozen_until` or \
             `frozen_after`";
        ensure!(!(self.frozen && has_stages), key = &format!("{key}.frozen"), "{why}");
        let is_empty = match (self.frozen_until, self.frozen_after) {
            (Some(Span::Steps(until)), Some(Span::Steps(after))) => after <= until,
            (Some(Span::Epochs(until)), Some(Span::Epochs(after))) => after <= until,
            _ => false,
        };
        ensure!(
            !is_empty,
            key = &format!("{key}.frozen_after"),
            "it must come after `frozen_until`"
        );
        Ok(())
    }
}

/// Refuses a pattern that takes no parameter, which is probably a mistake, and a parameter that its
/// algorithm cannot train.
pub fn check_parameters(
    spec: &LayoutSpec,
    optimizer: &OptimizerSpec,
    layout: &Layout,
) -> Result<()> {
    let slots = layout.slots().iter().filter(|it| it.variable.kind == VariableKind::Parameter);
    let parameters = slots.map(|slot| {
        (&*slot.average.map_or(slot, |average| &layout.slots()[average]).variable.name, slot)
    });
    let groups_of = |key: &str, pattern: &String| {
        let matched =
            parameters.clone().filter(|(name, _)| matches_any(slice::from_ref(pattern), name));
        let groups = Vec::from_iter(matched.map(|(_, slot)| slot.group));
        if groups.is_empty() {
            let mut names = parameters.clone().map(|(name, _)| name);
            let example = nearest(pattern, names.clone()).or(names.next()).unwrap_or_default();
            bail!(
                key = key,
                "no parameter matches `{pattern}`; use full names, such as `{example}`, and `*` \
                 matches any text"
            );
        }
        Ok(groups)
    };
    spec.trainable
        .iter()
        .flatten()
        .try_for_each(|it| groups_of("model.trainable", it).map(drop))?;
    for (nth, group) in spec.groups.iter().enumerate() {
        let key = &format!("optimizer.groups.{nth}.parameters");
        for pattern in &group.patterns {
            ensure!(
                groups_of(key, pattern)?.contains(&(nth + 1)),
                key = key,
                "earlier groups already have every parameter that `{pattern}` matches"
            );
        }
    }
    for (name, slot) in parameters.filter(|(_, slot)| slot.role == Role::Trained) {
        let (is_muon, shape) =
            (matches!(slot.stepped_by(optimizer).0, Method::Muon(_)), &slot.variable.shape);
        ensure!(
            !is_muon || shape.len() == 2,
            key = "optimizer",
            "muon trains only matrices, and `{name}` is {shape:?}; put it first, in a group with \
             kind = \"adamw\""
        );
    }
    Ok(())
}
