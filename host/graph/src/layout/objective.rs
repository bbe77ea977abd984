//! What a loss's objective must be like, and the totals that it names.

use std::collections::HashSet;

use trainer_core::{Objective, Result, ensure};

/// Each term can cost a backward pass and a copy of the gradient.
const MAX_TERMS: usize = 256;

/// Each term and metric: its name and its `per`.
pub fn ratios(objective: &Objective) -> impl Iterator<Item = [&String; 2]> {
    let terms = objective.terms.iter().map(|term| [&term.name, &term.per]);
    terms.chain(objective.metrics.iter().map(|metric| [&metric.name, &metric.per]))
}

pub fn total_names(objective: &Objective) -> Vec<String> {
    let mut seen = HashSet::new();
    ratios(objective).flatten().filter(|&name| seen.insert(name)).cloned().collect()
}

pub fn check_objective(objective: &Objective) -> Result<()> {
    ensure!(!objective.terms.is_empty(), "the objective has no term");
    ensure!(objective.terms.len() <= MAX_TERMS, "the objective has more than {MAX_TERMS} terms");
    for term in &objective.terms {
        ensure!(term.weight.is_finite(), "term `{}` has weight {}", term.name, term.weight);
    }
    let loss_is_the_term = matches!(&objective.terms[..], [term] if term.name == "loss");
    let mut seen = HashSet::new();
    for [name, _] in ratios(objective) {
        ensure!(seen.insert(name), "the objective names `{name}` twice");
        ensure!(
            name != "loss" || loss_is_the_term,
            "`loss` names the sum of the terms; only an objective's sole term may share that name"
        );
    }
    Ok(())
}
