//! The revision that every standard dataset takes: which samples show their class.

use trainer_sdk::prelude::*;

/// A sampler sends this as JSON. The other samples' `target` is then [`Field::NO_CLASS`].
#[derive(Serialize, Deserialize)]
pub struct Mask {
    pub labelled: Vec<u64>,
}

impl Mask {
    pub fn request(&self) -> Result<Request> {
        Ok(Request::Revise(serde_json::to_vec(self)?))
    }
}

/// A dataset that takes a [`Mask`] as its revision.
pub struct Maskable<D> {
    dataset: D,
    /// In order.
    labelled: Option<Vec<u64>>,
}

impl<D> Maskable<D> {
    fn masked(&self, index: u64, mut sample: Sample) -> Sample {
        if self.labelled.as_ref().is_some_and(|shown| shown.binary_search(&index).is_err()) {
            sample.set("target", Tensor::scalar(Field::NO_CLASS));
        }
        sample
    }
}

impl<D: Dataset> Dataset for Maskable<D> {
    type Config = D::Config;

    fn build_index(config: D::Config, role: &Role) -> Result<()> {
        D::build_index(config, role)
    }

    fn open(config: D::Config, role: &Role) -> Result<Self> {
        Ok(Self { dataset: D::open(config, role)?, labelled: None })
    }

    fn describe(&self) -> Result<Description> {
        self.dataset.describe()
    }

    fn get(&self, index: u64) -> Result<Sample> {
        self.dataset.get(index).map(|sample| self.masked(index, sample))
    }

    fn peek(&self, index: u64, fields: &[String]) -> Result<Sample> {
        self.dataset.peek(index, fields).map(|sample| self.masked(index, sample))
    }

    fn name(&self, index: u64) -> Result<String> {
        self.dataset.name(index)
    }

    fn revise(&mut self, revision: &[u8]) -> Result<()> {
        let mask = serde_json::from_slice(revision);
        let Mask { mut labelled } =
            mask.map_err(|error| Error::from(error).at("the sampler's revision"))?;
        crate::survey::classes(&self.describe()?).map_err(|error| error.at("to hide labels"))?;
        labelled.sort_unstable();
        self.labelled = Some(labelled);
        Ok(())
    }
}
