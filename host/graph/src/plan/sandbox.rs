//! How the result of a loss in sandbox form enters a plan's backward part.

use trainer_core::{DType, Gradient, LossValue, Named, Result, TensorType, bail, ensure, find};

use super::{Buffer, Plan, has_type};
use crate::Layout;

/// A buffer in the arena from which backward starts: the gradient, with respect to one model
/// output, of the weighted terms that share a gradient sum.
#[derive(Clone, Debug)]
pub struct Seed {
    pub(super) output: usize,
    pub(super) gradient: usize,
    pub buffer: Buffer,
}

impl Plan {
    /// Whether the backward part needs a [`LossValue`].
    pub fn takes_loss_value(&self) -> bool {
        self.sandbox_outputs.is_some()
    }

    /// The buffers to fill during the pause.
    pub fn seeds(&self) -> &[Seed] {
        &self.seeds
    }

    /// Checks what the loss returned, and puts its totals in the layout's order.
    pub fn accept(&self, layout: &Layout, loss: &LossValue, totals: &mut [f32]) -> Result<()> {
        let Some(outputs) = &self.sandbox_outputs else {
            bail!("the plan was not made for a loss in sandbox form");
        };
        for gradient in &loss.gradients {
            check_gradient(layout, outputs, gradient).map_err(|error| {
                let Gradient { term, output, .. } = gradient;
                error.at(format_args!("the gradient of `{term}` with respect to `{output}`"))
            })?;
        }
        for (total, name) in totals.iter_mut().zip(layout.total_names()) {
            *total = *find(&loss.totals, name).map_err(|error| error.at("the loss's totals"))?;
        }
        Ok(())
    }

    /// The contents of a seed, from a value that was [accepted](Self::accept).
    pub fn fill_seed(
        &self,
        layout: &Layout,
        seed: &Seed,
        loss: &LossValue,
        into: &mut [f32],
    ) -> Result<()> {
        let (output, _) = &self.sandbox_outputs.as_deref().unwrap_or_default()[seed.output];
        into.fill(0.0);
        for term in layout.terms_of(&layout.gradients()[seed.gradient]) {
            let matches = |given: &&Gradient| given.term == term.name && given.output == *output;
            for given in loss.gradients.iter().filter(matches) {
                for (sum, part) in into.iter_mut().zip(given.tensor.values::<f32>()?) {
                    *sum += term.weight * part;
                }
            }
        }
        Ok(())
    }
}

fn check_gradient(layout: &Layout, outputs: &Named<TensorType>, gradient: &Gradient) -> Result<()> {
    let is_term = layout.objective().terms.iter().any(|term| term.name == gradient.term);
    ensure!(is_term, "the objective has no such term");
    let wanted = find(outputs, &gradient.output)?;
    ensure!(wanted.dtype == DType::Float32, "that output is {wanted}, which has no gradient");
    ensure!(
        has_type(&gradient.tensor, wanted),
        "expected {wanted} like the output, found {}",
        gradient.tensor.tensor_type()
    );
    Ok(())
}
