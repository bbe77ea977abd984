//! All that must match between two machines for them to compute the same bits.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Deserializer, Serialize};
use trainer_base::ConfigError;
use trainer_base::limits::{DIFFERENCES_SHOWN, Time};
use trainer_base::watch::blocking;
use trainer_config::{FILE_KEYS, result_keys};
use trainer_core::Key;
use trainer_executor::{DATA_KEYS, Hardware};
use trainer_loader::{Load, Pipeline, Source};
use trainer_sandbox::{Digests, FileDigests};
use trainer_setup::Resolved;
use trainer_setup::identity::Places;
use trainer_setup::preflight::Run;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

/// How many samples of each dataset are read: at least the start of this range, and more as time
/// allows. The others are compared when two machines have read them.
const SAMPLES: Range<u64> = 16..4096;
const SAMPLING: Duration = Duration::from_millis(500);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Fingerprint {
    facts: BTreeMap<String, String>,
    /// By dataset and index. One that cannot be read now is left to the step that meets it.
    samples: BTreeMap<(usize, u64), u64>,
    /// What its plugins have read so far.
    #[serde(deserialize_with = "unless_absent")]
    files: Vec<FileDigests>,
    /// On the coordinator: the digests that those are checked against, and where its files are.
    #[serde(skip)]
    known: (Vec<Arc<Digests>>, Places),
}

/// So that a machine running an earlier release is told so.
fn unless_absent<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<FileDigests>, D::Error> {
    Ok(Vec::deserialize(from).unwrap_or_default())
}

impl Fingerprint {
    pub fn take(
        resolved: &Resolved,
        run: &Run,
        mut files: Vec<FileDigests>,
    ) -> Result<Self, ConfigError> {
        let config = toml::Table::try_from(&resolved.config);
        let mut facts = result_keys(&config.map_err(|error| resolved.source.refuse("", error))?);
        // Machines may keep the data in different places. It is the data that is compared.
        facts.retain(|key, _| ![".path", ".read"].iter().any(|end| key.ends_with(end)));
        facts.retain(|key, _| !key.starts_with("model.weights"));
        for table in ["model", "data.train", "data.eval"] {
            if facts.contains_key(&format!("{table}.built_in")) {
                FILE_KEYS.iter().for_each(|name| _ = facts.remove(&format!("{table}.{name}")));
            }
        }
        let prepared = xxh3_64(&serde_json::to_vec(&run.preparation).unwrap_or_default());
        facts.insert("data.train's hash of statistics".into(), format!("{prepared:016x}"));

        let limit = resolved.config.limits.io;
        let (version, build) =
            (env!("CARGO_PKG_VERSION"), file_hash("/proc/self/exe".as_ref(), limit)?);
        facts.insert("the binary".into(), format!("{version} (build {build})"));
        facts.insert("the device".into(), run.run_spec.device_kind());
        let versions = run.run_spec.hardware.versions().into_iter();
        facts.extend(versions.map(|(name, version)| (format!("the version of {name}"), version)));
        facts.insert("train.micro_batch".into(), run.schedule.batching.micro_batch.to_string());
        facts.insert("train.shard".into(), run.run_spec.is_sharded().to_string());
        if let Hardware::Cpu = run.run_spec.hardware {
            let hash = trainer_kernel_checks::operations::arithmetic_hash()
                .map_err(|why| ConfigError::new("the CPU", why))?;
            facts.insert("the hash of the CPU's arithmetic".into(), format!("{hash:016x}"));
        }
        for (key, fingerprint) in &run.data {
            facts.insert(
                key.clone(),
                format!("{} samples (index {:.8})", fingerprint.samples, fingerprint.index_xxh3),
            );
        }
        // These reads are no step's, so they stay out of the run's own digests.
        let sampled = Arc::new(Digests::default());
        let of_set = |(set, source)| {
            sample_hashes(source, sampled.clone()).map(move |(index, hash)| ((set, index), hash))
        };
        let samples = run.sources.iter().enumerate().flat_map(of_set).collect();
        files.extend(sampled.take_unsent());
        Ok(Self { facts, samples, files, known: (vec![sampled], resolved.places()) })
    }

    pub fn hold_to(&mut self, digests: Arc<Digests>) {
        self.known.0.push(digests);
    }

    /// How `theirs` differs from this one, the coordinator's, if it does.
    pub fn difference(&self, theirs: &Self) -> Option<String> {
        let keys: BTreeSet<_> = self.facts.keys().chain(theirs.facts.keys()).collect();
        // The binary, the device and the CPU first, since they may explain the rest.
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
        let (known, places) = &self.known;
        let files = theirs.files.iter().filter(|seen| known.iter().any(|it| it.contradict(seen)));
        let files: BTreeSet<_> = files.map(|seen| &seen.file).collect();
        let files =
            files.into_iter().map(|it| format!("its copy of {}, differs", places.describe(it)));
        let all: Vec<_> = facts.chain(files).chain(sample).take(DIFFERENCES_SHOWN).collect();
        (!all.is_empty()).then(|| all.join("; "))
    }
}

fn file_hash(path: &Path, limit: Time) -> Result<String, ConfigError> {
    let (mut hash, mut piece) = (Xxh3Default::new(), vec![0; 1 << 20]);
    let name = format!("reading {}", path.display());
    let refuse = |error| ConfigError::new(path.display(), error);
    let mut file = blocking(&*name, limit, || File::open(path)).map_err(refuse)?;
    while let count @ 1.. = blocking(&*name, limit, || file.read(&mut piece)).map_err(refuse)? {
        hash.update(&piece[..count]);
    }
    Ok(format!("{:016x}", hash.digest()))
}

fn sample_hashes(
    source: &Source,
    digests: Arc<Digests>,
) -> impl Iterator<Item = (u64, u64)> + use<> {
    let mut source = source.clone();
    source.dataset.digests = Some(digests.clone());
    let (mut pipeline, began) = (Pipeline::of_dataset(&source).ok(), Instant::now());
    let length = pipeline.as_ref().map_or(0, |it| it.description().length);
    let has_time = move |&nth: &u64| nth < SAMPLES.start || began.elapsed() < SAMPLING;
    // The first failure ends it, as each may take a deadline.
    (0..length.min(SAMPLES.end)).take_while(has_time).map_while(move |nth| {
        let (index, pipeline) = (Key(0).permute(length, nth), pipeline.as_mut()?);
        let batch = pipeline.load(&Load { places: vec![Some(index)], ..Load::default() }).ok()?;
        let seen = pipeline.take_reads().into_iter().flat_map(|read| read.digests);
        seen.for_each(|seen| _ = digests.add(seen));
        Some((index, xxh3_64(&postcard::to_stdvec(&batch).ok()?)))
    })
}
