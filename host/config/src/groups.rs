//! `[[optimizer.groups]]`: parameters that have their own learning rate or weight decay, or are
//! frozen for a time.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use trainer_base::text::nearest;
use trainer_control::Freeze;
use trainer_core::{Result, Span, bail, ensure};
use trainer_graph::{GroupSpec, Layout};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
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
}

impl GroupTable {
    pub fn spec(&self) -> GroupSpec {
        GroupSpec { patterns: self.parameters.clone(), weight_decay: self.weight_decay }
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

/// Refuses a pattern that gives its group no parameter, which is probably a mistake.
pub fn check_patterns(groups: &[GroupTable], layout: &Layout) -> Result<()> {
    let parameters = layout.parameters().iter().map(|parameter| {
        let slot = &layout.slots()[parameter.slot];
        (&*slot.average.map_or(slot, |average| &layout.slots()[average]).variable.name, slot.group)
    });
    for (nth, group) in groups.iter().enumerate() {
        let key = &format!("optimizer.groups.{nth}.parameters");
        for pattern in &group.parameters {
            let alone = GroupSpec { patterns: vec![pattern.clone()], weight_decay: None };
            let mut matched = parameters.clone().filter(|(name, _)| alone.takes(name)).peekable();
            if matched.peek().is_none() {
                let mut names = parameters.clone().map(|(name, _)| name);
                let example = nearest(pattern, names.clone()).or(names.next()).unwrap_or_default();
                bail!(
                    key = key,
                    "no parameter matches `{pattern}`; use full names, such as `{example}`, and \
                     `*` matches any text"
                );
            }
            let is_own = matched.any(|(_, group)| group == nth + 1);
            ensure!(
                is_own,
                key = key,
                "earlier groups already have every parameter that `{pattern}` matches"
            );
        }
    }
    Ok(())
}
