//! Turns the sums and counts that ranks report into the loss and its metrics.

use trainer_core::{Better, Figure, Objective, Ratio, Term};

use crate::{Confusion, Pass};

/// An evaluation's passes so far, added in the order of their samples.
#[derive(Default)]
pub struct EvalTotals {
    totals: Vec<f64>,
    pub samples: u64,
    pub confusion: Confusion,
}

impl EvalTotals {
    pub fn add(&mut self, pass: &Pass) {
        self.totals.resize(self.totals.len().max(pass.totals.len()), 0.0);
        self.totals.iter_mut().zip(&pass.totals).for_each(|(sum, &part)| *sum += f64::from(part));
        for (&pair, &count) in &pass.confusion {
            let sum = self.confusion.entry(pair).or_default();
            *sum = sum.saturating_add(count);
        }
    }

    /// The loss, and then its other metrics.
    pub fn metrics(&self, loss_formula: &LossFormula) -> Vec<Figure> {
        let loss = Figure::new("loss", loss_formula.loss(&self.totals), Better::WhenLower);
        [vec![loss], loss_formula.metrics(&self.totals)].concat()
    }
}

/// Turns a loss's totals into its metrics: the one place where sums are divided by counts.
#[derive(Clone, Debug)]
pub struct LossFormula {
    pub objective: Objective,
    /// The name of each total, in the order that ranks report them.
    pub names: Vec<String>,
}

impl LossFormula {
    fn ratio(&self, totals: &[f64], name: &str, per: &str) -> Option<f64> {
        let total = |name| totals.get(self.names.iter().position(|other| other == name)?).copied();
        let count = total(per).filter(|&count| count != 0.0)?;
        Some(total(name)? / if per == Term::SUM { 1.0 } else { count })
    }

    /// A term with nothing to count adds nothing.
    pub(crate) fn loss(&self, totals: &[f64]) -> f64 {
        let terms = self.objective.terms.iter();
        let weighted = terms.filter_map(|term| {
            Some(f64::from(term.weight) * self.ratio(totals, &term.name, &term.per)?)
        });
        weighted.fold(0.0, |loss, term| loss + term)
    }

    /// Each term, if there are several, and the loss's own metrics.
    pub(crate) fn metrics(&self, totals: &[f64]) -> Vec<Figure> {
        let Objective { terms, metrics, .. } = &self.objective;
        let terms =
            terms.iter().filter(|_| terms.len() > 1).map(|t| (&t.name, &t.per, Better::WhenLower));
        let figures = terms.chain(metrics.iter().map(|m| (&m.name, &m.per, m.better)));
        figures
            .filter_map(|(name, per, better)| {
                let value = self.ratio(totals, name, per)?;
                Some(match name == Ratio::LOG_PERPLEXITY {
                    true => Figure::new("perplexity", value.exp(), better),
                    false => Figure::new(name, value, better),
                })
            })
            .collect()
    }
}

#[test]
fn counts_of_confusion_stop_at_the_largest_number() {
    let pass = Pass { confusion: [([0, 1], u64::MAX)].into(), ..Pass::default() };
    let mut totals = EvalTotals::default();
    (0..2).for_each(|_| totals.add(&pass));
    assert_eq!(totals.confusion, pass.confusion);
}
