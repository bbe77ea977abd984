//! One thread's instances of a dataset and its transforms.

mod graphs;
mod loading;
mod randomness;

use std::sync::Arc;

use trainer_base::text::clipped;
use trainer_base::{Fault, Limits};
use trainer_core::{DType, Description, Field, Revision, Role, Stage};
use trainer_sandbox::{
    Binding, Dataset, FieldsAttributes, Index, IndexBytes, Kind, Restartable, SampleRead, Transform,
};

use crate::class_order::ClassOrder;
use crate::python::Python;
use crate::{Load, Subset};

/// All that it takes to open a [`Pipeline`].
#[derive(Clone)]
pub struct Source {
    pub dataset: Binding,
    pub role: Role,
    pub index: Index,
    /// If it is not all of the dataset.
    pub subset: Option<Arc<Subset>>,
    pub transforms: Vec<Binding>,
    pub limits: Limits,
}

impl Source {
    /// The dataset's own indices of a load's samples.
    fn in_dataset(&self, load: &Load) -> Load {
        let places = load.places.iter().map(|place| place.map(|it| self.index_in_dataset(it)));
        Load { places: places.collect(), ..load.clone() }
    }

    fn index_in_dataset(&self, number: u64) -> u64 {
        self.subset.as_ref().map_or(number, |it| it.index(number))
    }

    fn number_of(&self, index: u64) -> u64 {
        self.subset.as_ref().map_or(index, |it| it.number(index))
    }
}

struct Step {
    transform: Transform,
    stage: Stage,
    gives: Description,
    attributes: FieldsAttributes,
}

impl Step {
    fn takes_samples(&self) -> bool {
        matches!(self.stage, Stage::Sample | Stage::Either)
    }
}

pub struct Pipeline {
    source: Source,
    dataset: Dataset,
    /// Where micro-batches come from, if `dataset` only describes them.
    python: Option<Python>,
    revision: Option<Arc<Revision>>,
    raw: Description,
    raw_attributes: FieldsAttributes,
    class_order: ClassOrder,
    /// The names last peeked at, and the fields that they need. Those may have very many classes.
    peeked: Option<(Vec<String>, Arc<Description>)>,
    steps: Vec<Step>,
    /// The size of the largest sample in the last group. Until then, what the description says, if
    /// it does.
    sample_bytes: Option<usize>,
}

impl Pipeline {
    /// Opens the dataset and every transform.
    pub fn open(source: &Source) -> Result<Self, Fault> {
        let mut pipeline = Self::of_dataset(source)?;
        source.transforms.iter().try_for_each(|binding| pipeline.push(binding))?;
        Ok(pipeline)
    }

    pub fn restartable(source: Source) -> Restartable<Self> {
        Restartable::new(None, move || Self::open(&source))
    }

    /// Opens the dataset alone, for a caller that wants to know which plugin refuses.
    pub fn of_dataset(source: &Source) -> Result<Self, Fault> {
        let mut dataset = Dataset::open(&source.dataset, &source.role, source.index.bytes.clone())?;
        let (raw, class_order) = describe(&mut dataset, source)?;
        if raw.length == 0 {
            return Err(dataset.broke_contract("it has no samples"));
        }
        let sample_bytes = fixed_bytes(&raw);
        let (source, steps) = (source.clone(), Vec::new());
        Ok(Self {
            python: Python::of(&source.dataset, Kind::Dataset),
            source,
            raw_attributes: dataset.field_attributes().clone(),
            dataset,
            revision: None,
            raw,
            class_order,
            peeked: None,
            steps,
            sample_bytes,
        })
    }

    pub fn push(&mut self, binding: &Binding) -> Result<(), Fault> {
        let binding = Binding { fields: self.attributes().clone(), ..binding.clone() };
        let (mut transform, stage, gives) = Transform::open(&binding, self.description())?;
        if stage != Stage::Batch && self.steps.last().is_some_and(|last| !last.takes_samples()) {
            let how =
                "it works on samples, so it must come before any transform that makes batches";
            return Err(transform.broke_contract(how));
        }
        let gives = Description { length: self.raw.length, ..gives };
        self.steps.push(Step {
            attributes: transform.field_attributes().clone(),
            transform,
            stage,
            gives,
        });
        Ok(())
    }

    /// The samples as the dataset gives them.
    pub fn raw_description(&self) -> &Description {
        &self.raw
    }

    pub fn raw_attributes(&self) -> &FieldsAttributes {
        &self.raw_attributes
    }

    /// As the last transform leaves them.
    pub fn attributes(&self) -> &FieldsAttributes {
        self.attributes_after(self.steps.len())
    }

    fn attributes_after(&self, steps: usize) -> &FieldsAttributes {
        self.steps[..steps].last().map_or(&self.raw_attributes, |step| &step.attributes)
    }

    /// The samples as they leave the last transform.
    pub fn description(&self) -> &Description {
        self.description_after(self.steps.len())
    }

    fn description_after(&self, steps: usize) -> &Description {
        self.steps[..steps].last().map_or(&self.raw, |step| &step.gives)
    }

    /// Puts the dataset on a revision, or back on none, and gives its length there.
    pub fn revise(&mut self, wanted: Option<&Arc<Revision>>) -> Result<u64, Fault> {
        let unrevised = Revision::default();
        let held = self.revision.take();
        let [was, now] = [held.as_ref(), wanted].map(|it| it.map_or(&unrevised, |it| it));
        // Only a fresh instance undoes a sampler's change.
        if was.index != now.index || was.bytes.is_some() && now.bytes.is_none() {
            let Source { dataset, role, .. } = &self.source;
            self.dataset = Dataset::open(dataset, role, self.index_of(now))?;
        }
        if let Some(bytes) = &now.bytes {
            let own =
                self.source.subset.as_ref().map_or(Some(bytes.clone()), |it| it.revision(bytes));
            let how = "it cannot take this sampler's revision, since data.eval.holdout renumbers its samples";
            self.dataset.revise(&own.ok_or_else(|| self.dataset.broke_contract(how))?)?;
        }
        let (revised, _) = describe(&mut self.dataset, &self.source)?;
        if revised.fields != self.raw.fields {
            return Err(self.dataset.broke_contract("a revision changed its fields"));
        }
        if revised.length == 0 {
            return Err(self.dataset.broke_contract("a revision left it no samples"));
        }
        (self.raw, self.revision) = (revised, wanted.cloned());
        Ok(self.raw.length)
    }

    /// Builds the index again, from the files as they are now.
    pub fn rescan(&self, revision: &Revision) -> Result<Vec<u8>, Fault> {
        let role = Role { training: Some(self.raw.clone()), ..self.source.role.clone() };
        let index =
            Dataset::build_index(&self.source.dataset, &role, Some(self.index_of(revision)))?;
        Ok((*index.bytes).as_ref().to_vec())
    }

    pub fn index_of(&self, revision: &Revision) -> IndexBytes {
        match &revision.index {
            Some(rescanned) => rescanned.clone(),
            None => self.source.index.bytes.clone(),
        }
    }

    /// What the dataset has read for samples since this was last asked.
    pub fn take_reads(&mut self) -> Vec<SampleRead> {
        let mut reads = self.dataset.take_reads();
        reads
            .iter_mut()
            .for_each(|read| read.sample = read.sample.map(|it| self.source.number_of(it)));
        reads
    }

    pub fn name(&mut self, index: u64, revision: Option<&Arc<Revision>>) -> Result<String, Fault> {
        self.catch_up(revision)?;
        self.dataset.name(self.source.index_in_dataset(index)).map(clipped)
    }

    fn catch_up(&mut self, wanted: Option<&Arc<Revision>>) -> Result<(), Fault> {
        if self.revision.as_ref().map(Arc::as_ptr) == wanted.map(Arc::as_ptr) {
            return Ok(());
        }
        let here = self.revise(wanted)?;
        match wanted.map(|it| it.length).filter(|&elsewhere| elsewhere != here) {
            Some(elsewhere) => Err(self.dataset.broke_contract(format_args!(
                "one revision left {here} samples here, and {elsewhere} elsewhere"
            ))),
            None => Ok(()),
        }
    }
}

fn describe(dataset: &mut Dataset, source: &Source) -> Result<(Description, ClassOrder), Fault> {
    let mut described = dataset.describe()?;
    described.length = source.subset.as_ref().map_or(described.length, |it| it.length);
    let order = ClassOrder::align(&mut described, &source.role, dataset.field_attributes());
    Ok((described, order.map_err(|error| dataset.broke_contract(error))?))
}

/// The size of a sample's tensors, if it does not vary.
fn fixed_bytes(description: &Description) -> Option<usize> {
    let bytes = |field: &Field| {
        let width = field.dtype.map_or(0, DType::bytes);
        Some(field.fixed_shape()?.into_iter().fold(width, usize::saturating_mul))
    };
    description.fields.iter().try_fold(0, |sum, it| Some(bytes(it)?.saturating_add(sum)))
}
