//! A loss, and the model outputs that it is differentiated for.

use trainer_base::Fault;
use trainer_control::couples_samples;
use trainer_core::{Batch, Key, LossValue, Named, Objective, find};
use trainer_executor::LossRunner;
use trainer_graph::{ratios, total_names};

use crate::failure::{Failure, require};

pub struct Runner {
    pub inner: LossRunner,
    pub learned: Vec<String>,
}

impl Runner {
    pub fn objective(&self) -> &Objective {
        &self.inner.objective
    }

    pub fn couples(&self) -> bool {
        couples_samples(self.objective())
    }

    pub fn value(&mut self, batch: &Batch) -> Result<LossValue, Fault> {
        self.inner.evaluate(batch.clone(), Key(0), &[])
    }

    pub fn totals(&mut self, batch: &Batch) -> Result<Named<f64>, Fault> {
        Ok(self.value(batch)?.totals.into_iter().map(|(name, it)| (name, it.into())).collect())
    }

    /// With its gradients. All of it must be finite.
    pub fn differentiated(&mut self, batch: &Batch) -> Result<LossValue, Failure> {
        let value = self.inner.evaluate(batch.clone(), Key(0), &self.learned)?;
        for name in total_names(self.objective()) {
            let total = total(&value, &name)?;
            require!(total.is_finite(), "its total `{name}` is {total}");
        }
        for given in &value.gradients {
            let (term, output) = (&given.term, &given.output);
            require!(
                self.objective().terms.iter().any(|it| it.name == *term),
                "it gave a gradient for `{term}`, which is not a term"
            );
            let [found, wanted] = [&given.tensor, batch.tensor(output)?].map(|it| it.tensor_type());
            require!(
                found == wanted,
                "the gradient for `{output}` is {found}, but the output is {wanted}"
            );
            let is_finite = given.tensor.values::<f32>()?.iter().all(|it| it.is_finite());
            require!(is_finite, "the gradient of `{term}` for `{output}` is not finite");
        }
        Ok(value)
    }

    /// Those totals, each with what it is divided by.
    pub fn with_denominators(&self, is_wanted: impl Fn(&String) -> bool) -> Vec<String> {
        ratios(self.objective()).filter(|[name, _]| is_wanted(name)).flatten().cloned().collect()
    }
}

pub fn total(value: &LossValue, name: &str) -> Result<f64, Failure> {
    let found = find(&value.totals, name).map_err(|error| error.at("its totals"))?;
    Ok(f64::from(*found))
}
