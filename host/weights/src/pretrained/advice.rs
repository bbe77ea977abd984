//! Looks for the one change of prefix that would match the most tensors.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::matching::{Matching, rule_for};
use super::setting::Prefixes;

// Every missing name could be paired with every unused one, so these keep the error quick.
const MISSING_SAMPLED: usize = 32;
const UNUSED_SAMPLED: usize = 10_000;
const LONGEST_NAME: usize = 1000;
const CHANGES_TRIED: usize = 8;

/// The whole table to write, and how many more tensors it matches. Each change is really tried,
/// since one that fixes some names can break others.
pub(super) fn better_prefixes(
    matching: &Matching,
    prefixes: &Prefixes,
) -> Option<(Prefixes, usize)> {
    // A rule that matches nothing is likely the mistake, and could hide the new one.
    let useful = matching.taken.iter().filter_map(|pair| rule_for(pair.found.name, prefixes));
    let useful: Prefixes = useful.map(|(from, to)| (from.clone(), to.clone())).collect();

    let tried = likely_changes(matching).into_iter().filter_map(|(from, to)| {
        let mut changed = useful.clone();
        changed.insert(from.to_owned(), to.to_owned());
        changed.retain(|from, to| !(from.is_empty() && to.is_empty()));
        let gain = matching.taken_with(&changed)?.saturating_sub(matching.taken.len());
        (gain > 0).then_some((changed, gain))
    });
    tried.min_by_key(|(_, gain)| Reverse(*gain))
}

/// An unused tensor with the shape and the ending of a missing one votes for the prefixes that
/// turn one name into the other. The most voted come first, and among them the shortest.
fn likely_changes<'a>(matching: &Matching<'a>) -> Vec<(&'a str, &'a str)> {
    let misshapen = matching.misshapen.iter().map(|pair| &pair.found);
    let unused = misshapen.chain(matching.extra.values());
    let unused = unused.filter(|found| found.name.len() <= LONGEST_NAME).take(UNUSED_SAMPLED);
    let stride = matching.missing.len().div_ceil(MISSING_SAMPLED).max(1);

    let mut votes = BTreeMap::<(&'a str, &'a str), usize>::new();
    for found in unused {
        for wanted in matching.missing.iter().step_by(stride).filter(|wanted| found.fits(wanted)) {
            for change in changes(found.name, &wanted.variable.name) {
                *votes.entry(change).or_default() += 1;
            }
        }
    }
    let mut ranked: Vec<_> = votes.into_iter().collect();
    ranked.sort_by_key(|&((from, to), votes)| (Reverse(votes), from.len() + to.len()));
    ranked.into_iter().take(CHANGES_TRIED).map(|(change, _)| change).collect()
}

/// What stands before each ending of whole dotted parts that the two names share.
fn changes<'a>(theirs: &'a str, ours: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    let shared = theirs.rsplit('.').zip(ours.rsplit('.')).take_while(|(a, b)| a == b);
    shared.scan(0, move |with_dots: &mut usize, (part, _)| {
        *with_dots += part.len() + 1;
        let ending = *with_dots - 1;
        Some((&theirs[..theirs.len() - ending], &ours[..ours.len() - ending]))
    })
}
