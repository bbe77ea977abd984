//! One thread's instances of a dataset and its transforms.

mod graphs;
mod randomness;

use std::ops::Range;
use std::sync::Arc;

use trainer_base::text::clipped;
use trainer_base::{Fault, FaultKind, Limits, thread_status};

use trainer_core::{
    Batch, DType, Description, Field, Joined, Revision, Role, Sample, Stage, Tensor, with_elements,
};
use trainer_sandbox::{
    Binding, Dataset, FieldsAttributes, Index, IndexBytes, Kind, Restartable, SampleRead, Transform,
};
use xxhash_rust::xxh3::Xxh3Default;

use crate::class_order::ClassOrder;
use crate::collate::{collate, is_made_from};
use crate::python::Python;
use crate::{Load, Subset, conform};

/// Samples go through the plugins in groups of about this size, so that they stay in the cache.
const GROUP_BYTES: usize = 256 << 10;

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

    /// A fault has the index of the current sample, if there was one. All holes give an empty
    /// batch.
    pub fn load(&mut self, load: &Load) -> Result<Batch, Fault> {
        self.load_joining(self.steps_before_stacking(load), load)
    }

    /// The same batch, by the slower path that gives each sample a deadline and can blame one.
    pub fn load_carefully(&mut self, load: &Load) -> Result<Batch, Fault> {
        self.load_joining(self.steps_on_samples(load), load)
    }

    fn load_joining(&mut self, on_samples: usize, load: &Load) -> Result<Batch, Fault> {
        if load.places.iter().all(Option::is_none) {
            return Ok(Batch::default());
        }
        if let Some(python) = &mut self.python {
            let batch = python.load(&self.source.in_dataset(load)).map_err(|mut fault| {
                fault.index = fault.index.map(|it| self.source.number_of(it));
                fault
            })?;
            let checked = conform::check_batch(&batch, &self.raw).map(|()| batch);
            return checked.map_err(|error| self.dataset.broke_contract(error));
        }
        if let Some(names) = &load.only {
            return self.peek(load, names);
        }
        let mut batch = self.joined_after(on_samples, load)?;
        let end = self.steps.len() - load.left_out;
        for (nth, step) in self.steps[..end].iter_mut().enumerate().skip(on_samples) {
            if step.stage != Stage::Collate {
                batch = step.transform.map_batch(batch, load.key(nth, 0))?;
            }
            if step.stage == Stage::Either {
                let checked = conform::check_batch(&batch, &step.gives);
                checked.map_err(|error| step.transform.broke_contract(error))?;
            }
        }
        Ok(batch)
    }

    /// The samples as one micro-batch, after the first `steps` transforms.
    fn joined_after(&mut self, steps: usize, load: &Load) -> Result<Batch, Fault> {
        let collates = self.steps.get(steps).is_some_and(|next| next.stage == Stage::Collate);
        if steps == 0 && !collates && crosses_stacked(&self.raw, load.places.len()) {
            return self.stacked_by_dataset(load);
        }
        let samples = self.samples_after(steps, load)?;
        match collates {
            true => self.steps[steps].transform.collate(samples, load.key(steps, 0)),
            false => self.stack(&samples, self.description_after(steps), steps),
        }
    }

    fn stacked_by_dataset(&mut self, load: &Load) -> Result<Batch, Fault> {
        self.catch_up(load.revision.as_ref()).map_err(Fault::in_opening)?;
        thread_status::narrow(0);
        let joined = self.dataset.get_joined(&self.source.in_dataset(load).indices());
        match joined.map_err(|fault| load.at(fault, self.dataset.current_sample()))? {
            Joined::Loose(samples) => self.checked_and_stacked(samples, &self.raw, load),
            Joined::Stacked(mut batch) => {
                self.class_order.apply(&mut batch.tensors);
                conform::accept_stack(batch, &self.raw)
                    .map_err(|(place, error)| load.at(self.dataset.broke_contract(error), place))
            }
        }
    }

    fn checked_and_stacked(
        &self,
        mut samples: Vec<Sample>,
        description: &Description,
        load: &Load,
    ) -> Result<Batch, Fault> {
        samples.iter_mut().for_each(|sample| self.class_order.apply(&mut sample.tensors));
        match misfit(&samples, description) {
            Some((place, error)) => Err(load.at(self.dataset.broke_contract(error), Some(place))),
            None => self.stack(&samples, description, 0),
        }
    }

    /// They have been through so many `steps`.
    fn stack(
        &self,
        samples: &[Sample],
        description: &Description,
        steps: usize,
    ) -> Result<Batch, Fault> {
        collate(
            samples,
            description,
            self.attributes_after(steps),
            self.source.limits.plugin_result,
        )
        .map_err(|error| Fault::new(FaultKind::Contract, error))
    }

    /// The samples as they leave the last transform that works on samples.
    pub fn samples(&mut self, load: &Load) -> Result<Vec<Sample>, Fault> {
        self.samples_after(self.steps_on_samples(load), load)
    }

    fn samples_after(&mut self, steps: usize, load: &Load) -> Result<Vec<Sample>, Fault> {
        self.catch_up(load.revision.as_ref()).map_err(Fault::in_opening)?;
        let (indices, mut samples) = (self.source.in_dataset(load).indices(), Vec::new());
        while samples.len() < indices.len() {
            let together = self.sample_bytes.map_or(1, |bytes| GROUP_BYTES.div_ceil(bytes.max(1)));
            let group = samples.len()..indices.len().min(samples.len() + together);
            samples.extend(self.group(steps, load, &indices, group)?);
        }
        Ok(samples)
    }

    /// Some of them, by their numbers among the load's `indices`.
    fn group(
        &mut self,
        steps: usize,
        load: &Load,
        indices: &[u64],
        group: Range<usize>,
    ) -> Result<Vec<Sample>, Fault> {
        let at = |fault, nth: Option<usize>| load.at(fault, nth.map(|nth| group.start + nth));
        thread_status::narrow(group.start);
        let samples = self.dataset.get(&indices[group.clone()]);
        let mut samples = samples.map_err(|fault| at(fault, self.dataset.current_sample()))?;
        samples.iter_mut().for_each(|sample| self.class_order.apply(&mut sample.tensors));
        if let Some((place, error)) = misfit(&samples, &self.raw) {
            return Err(at(self.dataset.broke_contract(error), Some(place)));
        }
        let bytes = |it: &Sample| it.tensors.iter().map(|(_, tensor)| tensor.bytes()).sum();
        self.sample_bytes = samples.iter().map(bytes).max();

        let filled = (0..load.places.len()).filter(|&place| load.places[place].is_some());
        let filled = filled.skip(group.start).take(group.len());
        for (nth, Step { transform, gives, .. }) in self.steps[..steps].iter_mut().enumerate() {
            let keys: Vec<_> = filled.clone().map(|place| load.key(nth, place).0).collect();
            let mapped = transform.map_samples(samples, &keys);
            samples = mapped.map_err(|fault| at(fault, transform.current_sample()))?;
            if let Some((place, error)) = misfit(&samples, gives) {
                return Err(at(transform.broke_contract(error), Some(place)));
            }
        }
        Ok(samples)
    }

    fn steps_on_samples(&self, load: &Load) -> usize {
        self.steps[..self.steps.len() - load.left_out]
            .iter()
            .take_while(|step| step.takes_samples())
            .count()
    }

    /// The last transforms wait for the micro-batch if they can, and if that is faster.
    fn steps_before_stacking(&self, load: &Load) -> usize {
        let (mut count, samples) = (self.steps_on_samples(load), load.places.len());
        if self.steps.get(count).is_some_and(|next| next.stage == Stage::Collate) {
            return count;
        }
        while let Some(last) = self.steps[..count].last()
            && last.stage == Stage::Either
            && last.gives.is_uniform()
            && crosses_stacked(self.description_after(count - 1), samples)
        {
            count -= 1;
        }
        count
    }

    fn peek(&mut self, load: &Load, names: &[String]) -> Result<Batch, Fault> {
        self.catch_up(load.revision.as_ref()).map_err(Fault::in_opening)?;
        if names == [Field::SAMPLE_HASH] {
            return self.hashes(load);
        }
        self.peeked.take_if(|(earlier, _)| earlier != names);
        let (_, wanted) = self.peeked.get_or_insert_with(|| {
            let mut wanted = self.raw.clone();
            wanted.fields.retain(|field| names.iter().any(|name| is_made_from(name, &field.name)));
            (names.to_vec(), wanted.into())
        });
        let wanted = wanted.clone();
        let fields: Vec<_> = wanted.fields.iter().map(|field| field.name.clone()).collect();
        let samples = self.dataset.peek(&self.source.in_dataset(load).indices(), &fields);
        let mut samples = samples.map_err(|fault| load.at(fault, self.dataset.current_sample()))?;
        for sample in &mut samples {
            sample.tensors.retain(|(name, _)| fields.contains(name));
            sample.texts.retain(|(name, _)| fields.contains(name));
        }
        self.checked_and_stacked(samples, &wanted, load)
    }

    /// The label is left out, since a revision may hide it.
    fn hashes(&mut self, load: &Load) -> Result<Batch, Fault> {
        let hash = |mut sample: Sample| {
            sample.remove("target");
            let mut hash = Xxh3Default::new();
            for (_, Tensor { elements, .. }) in &sample.tensors {
                with_elements!(elements, all => hash.update(bytemuck::cast_slice(all)));
            }
            sample.texts.iter().for_each(|(_, text)| hash.update(text.as_bytes()));
            hash.digest() as i64
        };
        let hashes: Vec<_> = self.samples_after(0, load)?.into_iter().map(hash).collect();
        let batch = Batch { size: hashes.len(), ..Batch::default() };
        Ok(batch.with(Field::SAMPLE_HASH, Tensor::vector(hashes)))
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

/// Samples that need no padding cross the sandbox's boundary far faster as one micro-batch, while
/// that stays in the cache.
fn crosses_stacked(description: &Description, samples: usize) -> bool {
    description.is_uniform()
        && fixed_bytes(description).is_some_and(|it| it.saturating_mul(samples) <= GROUP_BYTES)
}

/// The size of a sample's tensors, if it does not vary.
fn fixed_bytes(description: &Description) -> Option<usize> {
    let bytes = |field: &Field| {
        let width = field.dtype.map_or(0, DType::bytes);
        Some(field.fixed_shape()?.into_iter().fold(width, usize::saturating_mul))
    };
    description.fields.iter().try_fold(0, |sum, it| Some(bytes(it)?.saturating_add(sum)))
}

fn misfit(samples: &[Sample], description: &Description) -> Option<(usize, trainer_core::Error)> {
    let mut checks = samples.iter().map(|sample| conform::check(sample, description)).enumerate();
    checks.find_map(|(place, check)| Some((place, check.err()?)))
}
