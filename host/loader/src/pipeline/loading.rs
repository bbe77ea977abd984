//! Takes a micro-batch's samples from the dataset through the transforms, and stacks them.

use std::ops::Range;

use trainer_base::{Fault, FaultKind, thread_status};
use trainer_core::{Batch, Description, Field, Joined, Sample, Stage, Tensor, with_elements};
use xxhash_rust::xxh3::Xxh3Default;

use super::{Pipeline, Step, fixed_bytes};
use crate::collate::{collate, is_made_from};
use crate::{Load, conform};

/// Samples go through the plugins in groups of about this size, so that they stay in the cache.
const GROUP_BYTES: usize = 256 << 10;

impl Pipeline {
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
}

/// Samples that need no padding cross the sandbox's boundary far faster as one micro-batch, while
/// that stays in the cache.
fn crosses_stacked(description: &Description, samples: usize) -> bool {
    description.is_uniform()
        && fixed_bytes(description).is_some_and(|it| it.saturating_mul(samples) <= GROUP_BYTES)
}

fn misfit(samples: &[Sample], description: &Description) -> Option<(usize, trainer_core::Error)> {
    let mut checks = samples.iter().map(|sample| conform::check(sample, description)).enumerate();
    checks.find_map(|(place, check)| Some((place, check.err()?)))
}
