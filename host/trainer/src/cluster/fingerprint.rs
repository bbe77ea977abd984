//! All that two machines must have alike to compute the same bits.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use trainer_base::limits::Time;
use trainer_base::watch::blocking;
use trainer_loader::{Load, Pipeline, Source};
use trainer_sandbox::Kind;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::backend::Hardware;
use crate::blueprint::DATA_KEYS;
use crate::config::result_keys;
use crate::refusal::Refusal;
use crate::setup::Resolved;
use crate::setup::preflight::Run;

/// Of each dataset, since an index need not cover the contents of files that are read in place.
const SAMPLES: u64 = 16;
const DIFFERENCES_SHOWN: usize = 5;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Fingerprint {
    facts: BTreeMap<String, String>,
    /// By dataset and index. One that cannot be read now is left to the step that meets it.
    samples: BTreeMap<(usize, u64), u64>,
}

impl Fingerprint {
    pub fn take(resolved: &Resolved, run: &Run) -> Result<Self, Refusal> {
        let config = toml::Table::try_from(&resolved.config);
        let mut facts = result_keys(&config.map_err(|error| resolved.source.refuse("", error))?);
        // Machines may keep the data in different places. It is the data that is compared.
        facts.retain(|key, _| ![".path", ".read"].iter().any(|end| key.ends_with(end)));
        facts.retain(|key, _| !key.starts_with("model.weights"));

        let limit = resolved.config.limits.io;
        // Such as a vocabulary. A dataset's own files show in its index and samples.
        resolved.config.clone().visit_plugins(|key, kind, _| {
            let roots = resolved.spec(key).grants.roots.iter().filter(|_| kind != Kind::Dataset);
            for (path, nth) in roots.filter(|path| path.is_file()).zip(1..) {
                facts.insert(format!("file {nth} of {key}"), file_hash(path, limit)?);
            }
            Ok(())
        })?;
        let (version, build) =
            (env!("CARGO_PKG_VERSION"), file_hash("/proc/self/exe".as_ref(), limit)?);
        facts.insert("the binary".into(), format!("{version} (build {build})"));
        facts.insert("the device".into(), run.blueprint.hardware.kind());
        let versions = run.blueprint.hardware.versions().into_iter();
        facts.extend(versions.map(|(name, version)| (format!("the version of {name}"), version)));
        facts.insert("train.micro_batch".into(), run.schedule.batching.micro_batch.to_string());
        if let Hardware::Cpu = run.blueprint.hardware {
            let hash = trainer_diagnostics::operations::arithmetic_hash()
                .map_err(|why| Refusal::new("the processor", why))?;
            facts.insert("the processor's arithmetic".into(), format!("{hash:016x}"));
        }
        for (key, print) in &run.data {
            facts.insert(
                key.clone(),
                format!("{} samples (index {:.8})", print.samples, print.index_xxh3),
            );
        }
        let of_set =
            |(set, source)| sample_hashes(source).map(move |(index, hash)| ((set, index), hash));
        Ok(Self { facts, samples: run.sources.iter().enumerate().flat_map(of_set).collect() })
    }

    /// How `theirs` differs from this one, the coordinator's, if it does.
    pub fn difference(&self, theirs: &Self) -> Option<String> {
        let keys: BTreeSet<_> = self.facts.keys().chain(theirs.facts.keys()).collect();
        // The binary, the device and the processor first, since they may explain the rest.
        let (causes, others): (Vec<_>, Vec<_>) =
            keys.into_iter().partition(|key| key.starts_with("the "));
        let facts = causes.into_iter().chain(others).filter_map(|key| {
            let [ours, theirs] =
                [self, theirs].map(|it| it.facts.get(key).map_or("not set", String::as_str));
            (ours != theirs).then(|| format!("{key} is {theirs}, and on the coordinator {ours}"))
        });
        let differs =
            |(place, hash): &(_, &u64)| theirs.samples.get(place).is_some_and(|it| it != *hash);
        let sample = self.samples.iter().map(|(&place, hash)| (place, hash)).find(differs);
        let sample =
            sample.map(|((set, index), _)| format!("sample {index} of {} differs", DATA_KEYS[set]));
        let all: Vec<_> = facts.chain(sample).take(DIFFERENCES_SHOWN).collect();
        (!all.is_empty()).then(|| all.join("; "))
    }
}

fn file_hash(path: &Path, limit: Time) -> Result<String, Refusal> {
    let (mut hash, mut piece) = (Xxh3Default::new(), vec![0; 1 << 20]);
    let name = format!("reading {}", path.display());
    let refuse = |error| Refusal::new(path.display(), error);
    let mut file = blocking(&*name, limit, || File::open(path)).map_err(refuse)?;
    while let count @ 1.. = blocking(&*name, limit, || file.read(&mut piece)).map_err(refuse)? {
        hash.update(&piece[..count]);
    }
    Ok(format!("{:016x}", hash.digest()))
}

fn sample_hashes(source: &Source) -> impl Iterator<Item = (u64, u64)> + use<> {
    let mut pipeline = Pipeline::of_dataset(source).ok();
    let length = pipeline.as_ref().map_or(0, |it| it.description().length);
    // The first failure ends it, as each may take a deadline.
    (0..length.min(SAMPLES)).map_while(move |nth| {
        let index = length / length.min(SAMPLES) * nth;
        let batch = pipeline.as_mut()?.load(&Load { places: vec![Some(index)], ..Load::default() });
        Some((index, xxh3_64(&postcard::to_stdvec(&batch.ok()?).ok()?)))
    })
}
