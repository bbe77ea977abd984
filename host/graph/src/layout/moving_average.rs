//! `model.moving_averages`: pairs each tensor of a copy with the one that it follows.

use std::collections::{HashMap, HashSet};
use std::iter::successors;

use trainer_core::attributes::VariableAttributes;
use trainer_core::graph::{CheckedGraph, Init, Rule, Variable, VariableKind};
use trainer_core::{Error, Result, bail, ensure};

use super::slot::{Role, Slot};
use super::spec::{MovingAverageSpec, below};

/// The name that a tensor of the module `from` has in the module `to`.
fn moved(name: &str, from: &str, to: &str) -> Option<String> {
    let rest = below(name, from)?;
    let dot = if to.is_empty() || rest.is_empty() { "" } else { "." };
    Some(format!("{to}{dot}{rest}"))
}

/// A slot that moves toward another at each step.
pub(super) struct Follower {
    pub slot: usize,
    pub source: usize,
    /// Which of the moving averages it belongs to.
    pub average: usize,
}

/// Gives the copies' slots their roles, and adds those of a copy that the model lacks. An error's key
/// is relative to the model's table.
pub(super) fn pair(
    model: &CheckedGraph,
    slots: &mut Vec<Slot>,
    specs: &[MovingAverageSpec],
) -> Result<Vec<Follower>> {
    let mut pairing = Pairing {
        by_name: slots.iter().map(|it| it.variable.name.clone()).zip(0..).collect(),
        rules: model.graph().updates.iter().map(|(name, rule)| (&**name, rule)).collect(),
        slots,
        specs,
        followers: Vec::new(),
    };
    for average in 0..specs.len() {
        let key = format!("moving_averages.{average}");
        pairing.pair(average).map_err(|error| Error::config(&key, error.message))?;
    }
    Ok(pairing.followers)
}

struct Pairing<'a> {
    slots: &'a mut Vec<Slot>,
    /// The model's own.
    by_name: HashMap<String, usize>,
    rules: HashMap<&'a str, &'a Rule>,
    specs: &'a [MovingAverageSpec],
    followers: Vec<Follower>,
}

impl Pairing<'_> {
    fn pair(&mut self, average: usize) -> Result<()> {
        let MovingAverageSpec { of, copy } = &self.specs[average];
        let is_copy = |name: &str| self.specs.iter().any(|it| below(name, &it.copy).is_some());
        let sources = self.names().filter(|name| !is_copy(name));
        let sources = sources.filter_map(|name| Some((name.clone(), moved(name, of, copy)?)));
        let (sources, earlier) = (Vec::from_iter(sources), self.followers.len());
        ensure!(!sources.is_empty(), "the model has no `{of}`; it has {}", self.modules());

        let held = self.names().filter_map(|name| Some((name.clone(), moved(name, copy, of)?)));
        let held = Vec::from_iter(held);
        if held.is_empty() {
            self.add_copy(&sources, average);
        } else {
            let is_lacking = |(source, own): &&(String, String)| {
                self.is_trained(source) && !self.by_name.contains_key(own)
            };
            if let Some((source, own)) = sources.iter().find(is_lacking) {
                bail!("`{source}` is trained, and the model has no `{own}`; {ONE_BY_ONE}");
            }
            held.iter().try_for_each(|(own, source)| self.follow(own, source, average))?;
        }
        ensure!(
            self.followers[earlier..].iter().any(|it| self.slots[it.source].role == Role::Trained),
            "`{copy}` would never move: `{of}` has no trained parameter that the two do not share"
        );
        Ok(())
    }

    /// For a tensor that the model has.
    fn follow(&mut self, name: &str, source_name: &str, average: usize) -> Result<()> {
        let slot = self.untied(self.by_name[name]);
        let rule = self.rules.get(&*self.slots[slot].variable.name).copied();
        let Some(source) = self.by_name.get(source_name).map(|&at| self.untied(at)) else {
            // Such as the centre that DINO keeps of its teacher's outputs.
            ensure!(
                rule.is_some(),
                "there is no `{source_name}` for `{name}` to follow; {ONE_BY_ONE}"
            );
            return Ok(());
        };
        let [own, followed] = [slot, source].map(|at| &self.slots[at]);
        let (original, role) = (followed.variable.name.clone(), followed.role);
        if slot == source || own.copy_of.as_ref() == Some(&original) {
            return Ok(());
        }
        if let Some(other) = &own.copy_of {
            bail!("`{name}` is a tied weight, and would follow both `{other}` and `{original}`");
        }
        let (shape, wanted) = (&own.variable.shape, &followed.variable.shape);
        ensure!(shape == wanted, "`{name}` is {shape:?}, and `{source_name}` is {wanted:?}");
        let nothing = HashSet::new();
        let mut origins =
            successors(Some(source), |&at| Some(self.by_name[self.slots[at].origin(&nothing)?]));
        ensure!(
            origins.all(|at| at != slot),
            "`{source_name}` is itself a copy of `{name}`; swap `of` and `copy`"
        );
        let follows = match (role, rule) {
            (Role::Frozen, _) => false,
            (_, None) => true,
            // The setting's decay takes the place of the model's.
            (_, Some(Rule::Follow(follow))) if follow.variable == original => true,
            (Role::Trained, Some(_)) => bail!(
                "the model changes `{name}` by itself; take that out of the model, or leave out \
                 this setting"
            ),
            // A batch norm that trains keeps the statistics of its own inputs.
            (_, Some(_)) => false,
        };
        let own = &mut self.slots[slot];
        own.copy_of = Some(original);
        if follows {
            own.role = Role::Buffer;
            self.followers.push(Follower { slot, source, average });
        } else if own.role == Role::Trained {
            own.role = Role::Frozen;
        }
        Ok(())
    }

    /// Ties stay ties, and the copy of a frozen tensor is only another name for it.
    fn add_copy(&mut self, names: &[(String, String)], average: usize) {
        let mut added = HashMap::new();
        for (source, name) in names {
            let source = self.untied(self.by_name[source]);
            let Slot { variable, attributes, role, .. } = &self.slots[source];
            let tied_to = match role {
                Role::Frozen => Some(variable.name.clone()),
                _ => added.get(&source).cloned(),
            };
            let variable = Variable {
                name: name.clone(),
                kind: VariableKind::Buffer,
                shape: variable.shape.clone(),
                init: Init::Copy(variable.name.clone()),
            };
            let (dtype, values) = (attributes.dtype, attributes.values.clone());
            let attributes = VariableAttributes { dtype, values, ..Default::default() };
            if tied_to.is_none() {
                added.insert(source, name.clone());
                self.followers.push(Follower { slot: self.slots.len(), source, average });
            }
            self.slots.push(Slot { tied_to, is_added: true, ..Slot::new(variable, attributes) });
        }
    }

    /// Of the model's own tensors, in their order.
    fn names(&self) -> impl Iterator<Item = &String> {
        self.slots[..self.by_name.len()].iter().map(|it| &it.variable.name)
    }

    fn untied(&self, slot: usize) -> usize {
        self.slots[slot].tied_to.as_ref().map_or(slot, |original| self.by_name[original])
    }

    fn is_trained(&self, name: &str) -> bool {
        self.slots[self.untied(self.by_name[name])].role == Role::Trained
    }

    /// The first few at the top.
    fn modules(&self) -> String {
        let mut seen = HashSet::new();
        let tops = self.names().filter_map(|it| it.split('.').next()).filter(|it| seen.insert(*it));
        Vec::from_iter(tops.take(8).map(|it| format!("`{it}`"))).join(", ")
    }
}

const ONE_BY_ONE: &str = "where the two differ, list the parts that they have in common one by one";
