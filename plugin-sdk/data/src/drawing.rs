//! Samplers that draw by weight, with replacement.

use std::cell::OnceCell;

use trainer_sdk::config::Table;
use trainer_sdk::prelude::*;

use crate::survey::Survey;

/// What gives each sample its weight.
pub trait Weigher: Sized + 'static {
    type Config: Table;

    fn open(config: Self::Config, data: &Description) -> Result<Self>;

    /// The draws in an epoch, if not one for each sample.
    fn samples(&self) -> Option<u64>;

    /// The field, of one number a sample, that the weights follow from.
    fn field(&self) -> Option<&str>;

    /// `values` are those of the field, and empty without one. A weight of NaN counts as 0.
    fn weights(&self, values: &[f32], epoch: &Epoch) -> Result<Vec<f64>>;
}

/// The sampler of a [`Weigher`].
pub struct Drawing<W> {
    weigher: W,
    survey: Survey,
    /// The sum of the weights up to each index, and with it.
    sums: OnceCell<Result<Vec<f64>>>,
}

fn running_sums(mut weights: Vec<f64>) -> Result<Vec<f64>> {
    let mut total = 0.0;
    for (index, weight) in weights.iter_mut().enumerate() {
        ensure!(
            weight.is_nan() || weight.is_finite() && *weight >= 0.0,
            "sample {index} has the weight {weight}"
        );
        total += weight.max(0.0);
        *weight = total;
    }
    ensure!(total.is_normal(), "the weights add up to {total}");
    Ok(weights)
}

impl<W: Weigher> Sampler for Drawing<W> {
    type Config = W::Config;

    fn open(config: W::Config, data: &Description) -> Result<Self> {
        let weigher = W::open(config, data)?;
        ensure!(weigher.samples() != Some(0), key = "samples", "it must be at least 1");
        let survey = Survey::new(weigher.field().unwrap_or_default().to_owned(), data);
        Ok(Self { weigher, survey, sums: OnceCell::new() })
    }

    fn prepare(&mut self, epoch: &Epoch) -> Result<Request> {
        self.sums.take();
        let survey =
            if self.weigher.field().is_some() { self.survey.request(epoch)? } else { None };
        let length = self.weigher.samples().unwrap_or(epoch.dataset_length);
        Ok(survey.unwrap_or(Request::Begin(EpochPlan {
            length,
            distinct: false,
            observe: Vec::new(),
        })))
    }

    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
        let sums = self
            .sums
            .get_or_init(|| running_sums(self.weigher.weights(self.survey.values(), epoch)?));
        let sums = sums.as_ref().map_err(Error::clone)?;
        let share = (epoch.key.bits(position) >> 11) as f64 / (1u64 << 53) as f64;
        Ok(sums.partition_point(|&sum| sum <= share * sums[sums.len() - 1]) as u64)
    }

    fn observe(&mut self, seen: Observation) -> Result<()> {
        self.survey.observe(seen, |row| row[0])
    }

    fn save(&self) -> Result<Vec<u8>> {
        Ok(self.survey.save())
    }

    fn restore(&mut self, state: &[u8]) -> Result<()> {
        self.survey.restore(state);
        Ok(())
    }
}

/// For each sample, the weight of its class; 0 if it has none.
pub fn by_class(classes: &[f32], weights: &[f64]) -> Vec<f64> {
    classes.iter().map(|&class| if class >= 0.0 { weights[class as usize] } else { 0.0 }).collect()
}
