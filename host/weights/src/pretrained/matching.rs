//! Pairs the file's tensors with the model's, and says what is left on each side.

use std::collections::{BTreeMap, HashSet};

use trainer_core::graph::Init;
use trainer_graph::Slot;
use wildmatch::WildMatch;

use super::Rejection;
use super::setting::Prefixes;
use super::stored::{Span, Stored, Tensors};

/// A tensor under the name that it has in the file.
#[derive(Clone, Copy)]
pub(super) struct Found<'a> {
    pub name: &'a str,
    pub stored: &'a Stored,
}

pub(super) struct Pair<'a> {
    pub found: Found<'a>,
    pub wanted: &'a Slot,
}

pub(super) struct Matching<'a> {
    tensors: &'a Tensors,
    wanted: &'a [Slot],
    ignored: &'a [WildMatch],
    pub taken: Vec<Pair<'a>>,
    pub misshapen: Vec<Pair<'a>>,
    pub missing: Vec<&'a Slot>,
    /// By their names after renaming.
    pub extra: BTreeMap<String, Found<'a>>,
}

impl<'a> Matching<'a> {
    pub fn new(
        tensors: &'a Tensors,
        prefixes: &Prefixes,
        ignored: &'a [WildMatch],
        wanted: &'a [Slot],
    ) -> Result<Self, Rejection> {
        let mut extra = renamed(tensors, prefixes)?;
        let counts = |name: &str| !ignored.iter().any(|pattern| pattern.matches(name));
        extra.retain(|name, _| counts(name));
        // A file may have a tied weight under any one of its names.
        for (alias, original) in
            wanted.iter().filter_map(|it| Some((&it.variable.name, it.tied_to.as_ref()?)))
        {
            if let Some(found) = extra.remove(alias).filter(|_| counts(original)) {
                extra.entry(original.clone()).or_insert(found);
            }
        }
        let (mut taken, mut misshapen, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        for wanted in
            wanted.iter().filter(|slot| slot.average.is_none() && counts(&slot.variable.name))
        {
            let mut names =
                [&wanted.variable.name].into_iter().chain(&wanted.attributes.also_named);
            match names.find_map(|name| extra.remove(name)) {
                // What is no tensor is refused by name when it is to be read.
                Some(found) if found.fits(wanted) || found.stored.view.is_err() => {
                    taken.push(Pair { found, wanted })
                }
                Some(found) => misshapen.push(Pair { found, wanted }),
                // A count, such as `num_batches_tracked`, may be absent, as in PyTorch.
                None if wanted.counter || wanted.attributes.is_new => {}
                None if matches!(wanted.variable.init, Init::Copy(_)) => {}
                None if wanted.copy_of.is_some() => {}
                None => missing.push(wanted),
            }
        }
        let replaced = wanted.iter().flat_map(|slot| &slot.attributes.replaces);
        let replaced = Vec::from_iter(replaced.map(|pattern| WildMatch::new(pattern)));
        extra.retain(|name, _| !replaced.iter().any(|pattern| pattern.matches(name)));
        // `torch.save` keeps a tie as two names for one storage.
        let places: HashSet<_> = taken.iter().filter_map(|pair| pair.found.place()).collect();
        extra.retain(|_, found| found.place().is_some_and(|it| !places.contains(&it)));
        Ok(Self { tensors, wanted, ignored, taken, misshapen, missing, extra })
    }

    /// How many tensors other prefixes would give, if they are usable.
    pub fn taken_with(&self, prefixes: &Prefixes) -> Option<usize> {
        Self::new(self.tensors, prefixes, self.ignored, self.wanted)
            .ok()
            .map(|other| other.taken.len())
    }

    pub fn is_whole(&self) -> bool {
        self.missing.is_empty() && self.extra.is_empty() && self.misshapen.is_empty()
    }

    pub fn totals(&self) -> String {
        let (missing, extra) = (self.missing.len(), self.extra.len());
        format!("{missing} missing, {extra} extra, {} misshapen", self.misshapen.len())
    }

    /// A line for each of the first `most` of each kind.
    pub fn mismatches(&self, most: usize) -> Vec<String> {
        let missing = self.missing.iter().map(|wanted| {
            format!("missing from the file: {} {:?}", wanted.variable.name, wanted.variable.shape)
        });
        let extra = self.extra.iter().map(|(name, found)| {
            format!("extra in the file: {} {:?}", found.called(name), found.stored.shape)
        });
        let misshapen = self.misshapen.iter().map(|Pair { found, wanted }| {
            let (name, theirs, ours) =
                (found.called(&wanted.variable.name), &found.stored.shape, &wanted.variable.shape);
            format!("misshapen: {name} is {theirs:?} in the file and {ours:?} in the model")
        });
        [
            capped(missing, most, "missing"),
            capped(extra, most, "extra"),
            capped(misshapen, most, "misshapen"),
        ]
        .concat()
    }
}

impl<'a> Found<'a> {
    /// Where its values are, unless it is no tensor.
    fn place(&self) -> Option<(Span, usize, &'a [usize], &'a [usize])> {
        let view = self.stored.view.as_ref().ok()?;
        Some((view.storage, view.offset, &view.strides, &self.stored.shape))
    }

    /// PyTorch too takes `[1]` for a scalar.
    pub fn fits(&self, wanted: &Slot) -> bool {
        self.stored.shape == wanted.variable.shape
            || (wanted.variable.shape.is_empty() && self.stored.shape == [1])
    }

    fn called(&self, new_name: &str) -> String {
        if new_name == self.name {
            new_name.to_owned()
        } else {
            format!("{} (renamed {new_name})", self.name)
        }
    }
}

/// The prefix that applies to a name in the file, and its replacement.
pub(super) fn rule_for<'p>(name: &str, prefixes: &'p Prefixes) -> Option<(&'p String, &'p String)> {
    // Prefixes of one name sort by length, so the last is the longest.
    prefixes.iter().rfind(|(from, _)| name.starts_with(from.as_str()))
}

fn renamed<'a>(
    tensors: &'a Tensors,
    prefixes: &Prefixes,
) -> Result<BTreeMap<String, Found<'a>>, Rejection> {
    let mut by_new_name = BTreeMap::<String, Found<'a>>::new();
    for (name, stored) in tensors {
        let new_name = match rule_for(name, prefixes) {
            Some((from, to)) => format!("{to}{}", &name[from.len()..]),
            None => name.clone(),
        };
        if let Some(Found { name: other, .. }) = by_new_name.get(&new_name) {
            let why = format!("`prefixes` turns both `{other}` and `{name}` into `{new_name}`");
            return Err(Rejection::new(why));
        }
        by_new_name.insert(new_name, Found { name, stored });
    }
    Ok(by_new_name)
}

fn capped(lines: impl ExactSizeIterator<Item = String>, most: usize, kind: &str) -> Vec<String> {
    let rest = lines.len().saturating_sub(most);
    lines.take(most).chain((rest > 0).then(|| format!("and {rest} more {kind}"))).collect()
}
