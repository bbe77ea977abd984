//! Checks that a dataset's samples match its description, whichever call returns them.

use trainer_base::{Fault, FaultKind};
use trainer_config::schema::Keys;
use trainer_core::{Batch, Description, Joined, Named};
use trainer_loader::{Pipeline, Source};
use trainer_sandbox::{Binding, Dataset};

use super::harness::{Harness, spread};
use super::invariants::{Invariants, Probe};
use super::report::{Check, CheckLog, CheckResult, Failure, require};
use super::table;

/// A larger set is not indexed again for each edge value, which it may well accept.
const SMALL_SET: u64 = 10_000;

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let role = harness.role(&harness.key)?;
    let open = |dataset: &Binding| {
        let index = Dataset::build_index(dataset, &role, None)?;
        let (dataset, role, limits) = (dataset.clone(), role.clone(), harness.limits());
        let source = Source { dataset, role, index, subset: None, transforms: Vec::new(), limits };
        Pipeline::of_dataset(&source).map(|pipeline| (source, pipeline))
    };
    let Some((source, mut pipeline)) = table::open_once(log, &harness.subject, open) else {
        return Ok(());
    };
    let length = pipeline.description().length;
    log.check(Check::Config, || {
        table::bad_tables(&harness.subject, keys, length <= SMALL_SET, open)
    });

    let open = || Dataset::open(&source.dataset, &role, source.index.bytes.clone());
    log.check(Check::Samples, || {
        let tried = as_described(harness, &mut pipeline)?;
        agree(&mut open()?, pipeline.description()).map(|()| tried)
    });

    let groups = spread(length, &[4; 4]);
    let gets = groups.iter().map(|indices| {
        let title = format!("`get` of {indices:?}");
        Probe::divisible(title, indices.len(), |it: &mut Dataset, part| it.get(&indices[part]))
    });
    let probes = gets.chain([Probe::new("`describe`".into(), Dataset::describe)]).collect();
    // New samples each time, so that a cache of them shows as growth.
    let next = std::cell::Cell::new(0);
    let roam = Probe::new(String::new(), |it: &mut Dataset| {
        let first = next.replace(next.get() + 16);
        let indices: Vec<_> = (first..first + 16).map(|index| index % length).collect();
        // A bad sample is not this check's to report.
        it.get(&indices)
            .map(drop)
            .or_else(|fault| if fault.kind == FaultKind::PluginError { Ok(()) } else { Err(fault) })
    });
    Invariants { open: &open, memory: Dataset::memory, save_restore: None, probes }
        .examine_with(Some(roam), log);
    Ok(())
}

/// Loads micro-batches from all over the set, as a run would.
pub fn as_described(harness: &Harness, pipeline: &mut Pipeline) -> CheckResult {
    let Description { length, fields } = pipeline.description().clone();
    for (nth, field) in fields.iter().enumerate() {
        let is_new = fields[..nth].iter().all(|other| other.name != field.name);
        require!(is_new, "two fields are named `{}`", field.name);
    }
    let groups = spread(length, &vec![8; length.div_ceil(8).min(32) as usize]);
    for indices in &groups {
        let batch = pipeline.load(&harness.load(indices)).map_err(|mut fault| {
            fault.sample = fault.index.and_then(|index| pipeline.name(index, None).ok());
            fault
        })?;
        trainer_loader::check_batch(&batch, pipeline.description())?;
    }
    Ok(format!("{} of {length} are as described", length.min(8 * groups.len() as u64)))
}

/// `name`, `peek` and `stacks` give what `get` does.
fn agree(dataset: &mut Dataset, description: &Description) -> Result<(), Failure> {
    let indices = spread(description.length, &[3]).concat();
    for &index in &indices {
        let sample = dataset.get(&[index])?.remove(0);
        if format!("{sample:?}") != format!("{:?}", dataset.get(&[index])?[0]) {
            // It does not agree with itself, which `fresh` will say.
            return Ok(());
        }
        let (named, name) = (&sample.name, dataset.name(index)?);
        require!(*named == name, "`get` calls sample {index} {named:?}, and `name` {name:?}");
        for (field, tensor) in &sample.tensors {
            let peeked = dataset.peek(&[index], std::slice::from_ref(field))?.remove(0);
            let is_same =
                format!("{:?}", peeked.tensor(field).ok()) == format!("{:?}", Some(tensor));
            require!(is_same, "`peek` and `get` differ in field `{field}` of sample {index}");
        }
    }
    let expected = contents(Joined::Loose(dataset.get(&indices)?));
    let is_same = contents(dataset.get_joined(&indices)?) == expected;
    require!(is_same, "`stacks` and `get` differ in samples {indices:?}");
    Ok(())
}

/// The fields by name, stacked if they can be, and written out so that a NaN equals itself.
fn contents(joined: Joined) -> String {
    fn sort<T>(fields: &mut Named<T>) {
        fields.sort_by(|left, right| left.0.cmp(&right.0));
    }
    match joined {
        Joined::Stacked(mut batch) => {
            sort(&mut batch.tensors);
            format!("{batch:?}")
        }
        Joined::Loose(mut samples) => {
            for sample in &mut samples {
                sample.name.clear();
                sort(&mut sample.tensors);
                sort(&mut sample.texts);
            }
            Batch::stack(&samples).map_or_else(|| format!("{samples:?}"), |it| format!("{it:?}"))
        }
    }
}
