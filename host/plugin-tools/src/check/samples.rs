//! Reads a set through a dataset and its transforms, as far as time allows.

use std::collections::{BTreeMap, HashSet};

use trainer_base::{Fault, FaultKind};
use trainer_core::{Description, Key, Mode, Sample, with_elements};
use trainer_loader::{Load, Pipeline, Source};
use trainer_sandbox::Restartable;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::report::CheckResult;
use super::values;
use crate::batches::{boxes, unstack};
use crate::failure::{Failure, require};
use crate::harness::Harness;

/// Of micro-batches, in turn. An epoch's last may be of any size.
const SIZES: [u64; 5] = [8, 1, 8, 3, 16];
/// A transform may go wrong for one key in hundreds, so a small set is read again to make so many.
const DRAWS: u64 = 2000;
/// Fewer samples may well be alike by chance.
const ENOUGH: u64 = 8;
/// Of each field, this many different values are counted.
const COUNTED: usize = 1 << 20;

/// The different values that each field has had, by their hashes.
#[derive(Default)]
pub struct Variety(BTreeMap<String, HashSet<u64>>);

impl Variety {
    pub fn add(&mut self, sample: &Sample) {
        let tensors = sample.tensors.iter().filter(|(_, it)| it.count() > 0).map(|(name, it)| {
            (name, with_elements!(&it.elements, all => bytemuck::cast_slice::<_, u8>(all)))
        });
        let mut whole = 0;
        for (name, bytes) in
            tensors.chain(sample.texts.iter().map(|(name, it)| (name, it.as_bytes())))
        {
            whole = xxh3_64_with_seed(bytes, whole);
            self.count(name, xxh3_64_with_seed(bytes, 0));
        }
        self.count("", whole);
    }

    fn count(&mut self, name: &str, hash: u64) {
        let seen = self.0.entry(name.into()).or_default();
        seen.extend((seen.len() < COUNTED).then_some(hash));
    }

    /// Of a field, or with no name, of whole samples.
    pub fn of(&self, name: &str) -> usize {
        self.0.get(name).map_or(0, HashSet::len)
    }
}

/// `upstream` is the set as it reaches the last transform, if that is the one to be checked. What
/// is wrong already there is not its mistake.
pub fn read_all(harness: &Harness, source: &Source, upstream: Option<&Source>) -> CheckResult {
    let mut pipeline = Pipeline::restartable(source.clone());
    let mut upstream = upstream.cloned().map(Pipeline::restartable);
    let data = pipeline.call(|it| Ok(it.description().clone()))?;
    check_description(&data)?;
    let (length, has_time) = (data.length, harness.timer());
    let wanted = if upstream.is_some() { length.max(DRAWS) } else { length };

    let (mut variety, mut read, mut unfit) = (Variety::default(), 0, 0);
    let mut farthest = 0.0;
    for size in SIZES.into_iter().cycle() {
        if read == wanted || read >= ENOUGH && !has_time() {
            break;
        }
        let load = load_at(harness, length, read..wanted.min(read + size));
        read += load.places.len() as u64;
        let examined = examine(&mut pipeline, &load);
        if examined.is_err() && upstream.as_mut().is_some_and(|it| examine(it, &load).is_err()) {
            unfit += load.places.len();
            continue;
        }
        for sample in &examined? {
            variety.add(sample);
            let is_large = values::sides(sample).is_some_and(|sides| sides[0].min(sides[1]) >= 8);
            let corners = boxes(sample).filter(|_| is_large).unwrap_or_default().as_flattened();
            farthest = corners.iter().copied().fold(farthest, f32::max);
        }
    }

    let read = read.min(length);
    if variety.of("") == 0 && unfit > 0 {
        return Err(Failure::Skip("no sample reaches it whole"));
    }
    // A transform may well make them shares, for its own model.
    require!(
        farthest == 0.0 || farthest > 1.0 || upstream.is_some(),
        "every box lies within the image's first pixel; give pixels, not shares of the image"
    );
    let has_one_class = data.field("target").is_ok_and(|it| it.classes.len() == 1);
    let learns = source.role.mode == Mode::Train && !has_one_class;
    for name in ["", "input"].into_iter().chain(learns.then_some("target")) {
        let was_alike = |upstream: &mut Restartable<Pipeline>| {
            let (mut before, load) =
                (Variety::default(), load_at(harness, length, 0..read.min(64)));
            examine(upstream, &load).iter().flatten().for_each(|sample| before.add(sample));
            before.of(name) <= 1
        };
        let what =
            if name.is_empty() { "are alike".into() } else { format!("have the same `{name}`") };
        require!(
            variety.of(name) != 1 || read < ENOUGH || upstream.as_mut().is_some_and(was_alike),
            "all {read} samples that were read {what}"
        );
    }
    let distinct = variety.of("") as u64;
    let repeats = match distinct < read.min(COUNTED as u64) && unfit == 0 {
        true => format!(", and {distinct} of them differ"),
        false => String::new(),
    };
    let but =
        if unfit > 0 { format!(", but for {unfit} that failed before it") } else { String::new() };
    let rest = harness.patience.filter(|_| read < length);
    let rest = rest.map(|time| format!("; that took its {time:.1?}, and --all reads the rest"));
    Ok(format!("{read} of {length} are sound{repeats}{but}{}", rest.unwrap_or_default()))
}

fn check_description(Description { fields, .. }: &Description) -> Result<(), Failure> {
    for (nth, field) in fields.iter().enumerate() {
        let name = &field.name;
        require!(fields[..nth].iter().all(|it| it.name != *name), "two fields are named `{name}`");
        let mut seen = HashSet::new();
        let twice = field.classes.iter().find(|class| !seen.insert(*class));
        let is_class = field.shape.is_empty() && twice.is_some();
        require!(!is_class, "two classes of `{name}` are named {:?}", twice.map_or("", |it| it));
    }
    Ok(())
}

/// Those positions of a shuffled order that begins with the set's two ends, where mistakes gather.
fn load_at(harness: &Harness, length: u64, positions: std::ops::Range<u64>) -> Load {
    let index = |position: u64| match position % length {
        0 => length - 1,
        1 => 0,
        later => 1 + Key(0).permute(length - 2, later - 2),
    };
    let indices = Vec::from_iter(positions.clone().map(index));
    Load { position: positions.start, ..harness.load(&indices) }
}

fn examine(pipeline: &mut Restartable<Pipeline>, load: &Load) -> Result<Vec<Sample>, Failure> {
    let examined = pipeline.call(|pipeline| {
        let (batch, data) = (pipeline.load(load)?, pipeline.description());
        let broken = |how: String| Fault::new(FaultKind::Contract, how);
        trainer_loader::check_batch(&batch, data).map_err(|error| broken(error.message))?;
        let samples = unstack(&batch);
        for (sample, index) in samples.iter().zip(load.indices()) {
            if let Err(Failure::Wrong(how)) = values::check(sample, data, pipeline.attributes()) {
                let mut fault = broken(how);
                fault.index = Some(index);
                return Err(fault);
            }
        }
        Ok(samples)
    });
    examined.map_err(|mut fault| {
        fault.sample = fault.index.and_then(|index| pipeline.call(|it| it.name(index, None)).ok());
        fault.into()
    })
}
