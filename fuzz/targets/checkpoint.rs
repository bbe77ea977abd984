//! A run folder with one file changed, and the checksums made to fit. What is accepted is resumed.
//!
//! An input is a byte of settings, the file's number, and its contents.

#![no_main]

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde_json::json;
use trainer_base::Limits;
use trainer_base::text::sha256;
use trainer_checkpoint::{Checkpoint, Entry, RunFolder, RunView, Series, Summary};
use trainer_control::{BadSample, Length, SkippedSamples, TrainState};
use trainer_core::Revision;
use trainer_fuzz::safetensors::with_true_lengths;
use trainer_fuzz::{SCRATCH, job, mutate, weights};
use trainer_graph::{Buffer, LayoutSpec, Method, StateLayout};

const HAS_FROZEN: u8 = 1;
const KEEPS_LENGTHS: u8 = 2;
const SUMS: &str = "SHA256SUMS";
const FROZEN: &str = "../../frozen.safetensors";
const DESCRIPTION: &str = r#"{"format":1,"base":"","plugins":["p"],"first_inputs":[["x",{"dtype":"float32","shape":[2]}]],
"dataset":{"length":8,"fields":[]},"transformed":{"length":8,"fields":[]},"fitted_micro_batch":2,"statistics":{"x":[]},
"parent":{"checkpoint":"c","step":1,"changes":[]}}"#;

/// A run folder that the real writer has made.
struct Original {
    view: RunView,
    entry: Entry,
    layout: StateLayout,
    /// By their paths from the checkpoint. Those that `SUMS` lists come first, in its order.
    files: Vec<(String, Vec<u8>)>,
    frozen_sha256: String,
}

static ORIGINALS: LazyLock<[Original; 2]> = LazyLock::new(|| [false, true].map(Original::new));

fuzz_target!(init: trainer_fuzz::write_seeds(seeds()), |bytes: &[u8]| {
    resume(bytes);
});

fuzz_mutator!(|bytes: &mut [u8], length: usize, most: usize, seed: u32| {
    mutate::with_edges(bytes, length, most, seed)
});

fn seeds() -> Vec<Vec<u8>> {
    let files = (0..).zip(&*ORIGINALS).flat_map(|(bits, original)| {
        (0..).zip(&original.files).map(move |(nth, (_, file))| [&[bits, nth], &file[..]].concat())
    });
    files.inspect(|seed| assert!(resume(seed), "a seed is refused")).collect()
}

fn train_state() -> TrainState {
    let mut state = job::run(job::first_state(), |_| {})
        .saved
        .into_iter()
        .find(|it| it.cursor.step == 3)
        .unwrap();
    let revision = Revision { index: Some(vec![1].into()), bytes: Some(vec![2]), length: 8 };
    let samples = vec![BadSample { set: 0, index: 5, name: "five".into() }];
    state.cursor.revision = Some(revision.into());
    state.skipped_samples = Arc::new(SkippedSamples { samples, holes: [(0, 5)].into() });
    TrainState { skipped_steps: vec![2], ..state }
}

impl Original {
    fn new(has_frozen: bool) -> Self {
        let (path, limits) = (SCRATCH.join(has_frozen.to_string()), Limits::default());
        let spec =
            LayoutSpec { trainable: has_frozen.then(|| vec!["b".into()]), ..Default::default() };
        let adam = Method::Adam { betas: [0.9, 0.999], eps: 1e-8, decoupled: true };
        let layout = StateLayout::new(&weights::layout(&spec), &adam);
        let zeros = |buffer: Buffer| Ok(vec![0; buffer.bytes()]);
        let run = RunFolder::open(&path, limits).unwrap();
        let frozen_sha256 = run.write_frozen(&layout, &zeros).unwrap();
        run.write_summary(&Summary::default()).unwrap();
        fs::write(path.join("description.json"), DESCRIPTION).unwrap();
        let data = json!({"data.train": {"samples": 8, "plugin_sha256": "", "index_xxh3": ""}});
        let checkpoint = Checkpoint {
            train_state: train_state(),
            data: serde_json::from_value(data).unwrap(),
            schedule: Some("0".into()),
            device: "cpu".into(),
            libraries: [("cuDNN".into(), "9".into())].into(),
            best: Some(0.5),
            frozen_sha256: has_frozen.then(|| frozen_sha256.clone()),
        };
        let (entry, view) =
            (Entry { series: Series::latest(), step: 3 }, RunView::new(&path, &limits));
        let (checkpoints, encoded) =
            (view.checkpoints(), checkpoint.encode(&layout, &zeros).unwrap());
        checkpoints.write(&entry, &encoded, 1).unwrap();
        assert!(view.described().is_some(), "the seed's description is refused");

        let others = [SUMS, FROZEN, "../../description.json", "../../summary.json"];
        let names = encoded.into_iter().map(|(name, _)| name).chain(others);
        let read =
            |name: &str| (name.into(), fs::read(checkpoints.path(&entry).join(name)).unwrap());
        Self { files: names.map(read).collect(), view, entry, layout, frozen_sha256 }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.view.checkpoints().path(&self.entry).join(name)
    }

    fn write_with(&self, changed: &str, contents: &[u8]) {
        let (mut sums, frozen) = (String::new(), (changed == FROZEN).then(|| sha256(contents)));
        for (name, original) in &self.files {
            let file = match (&**name, &frozen) {
                _ if name == changed => contents.to_vec(),
                (SUMS, _) => sums.clone().into(),
                ("checkpoint.json", Some(hash)) => {
                    String::from_utf8_lossy(original).replace(&self.frozen_sha256, hash).into()
                }
                _ => original.clone(),
            };
            sums += &format!("{}  {name}\n", sha256(&file));
            trainer_fuzz::write(&self.path(name), &file);
        }
    }
}

/// Says whether the checkpoint was accepted.
fn resume(bytes: &[u8]) -> bool {
    let &[bits, nth, ref contents @ ..] = bytes else { return false };
    let original = &ORIGINALS[usize::from(bits & HAS_FROZEN)];
    let Original { view, entry, layout, files, .. } = original;
    let name = &files[usize::from(nth) % files.len()].0;
    if name.ends_with(".safetensors") && bits & KEEPS_LENGTHS == 0 {
        original.write_with(name, &with_true_lengths(contents));
    } else {
        original.write_with(name, contents);
    }

    let checkpoints = view.checkpoints();
    _ = (view.described(), view.summary(), view.frozen_types());
    _ = (checkpoints.newest_reach(), checkpoints.newest_index());
    // As `export` does.
    if let Some(files) = checkpoints.weights(entry).ok().flatten().and_then(|it| it.contents().ok())
    {
        _ = trainer_checkpoint::select_weights(&files, Some(&["cat".into()]), |it| Some(it.into()));
    }
    let write = |buffer: Buffer, bytes: &[u8]| {
        assert_eq!(bytes.len(), buffer.bytes());
        Ok(())
    };
    let Ok(Checkpoint { mut train_state, .. }) = checkpoints.read(entry, layout, &write) else {
        return false;
    };
    // As the supervisor does: the run continues at the length that its config has now.
    let TrainState { cursor, history, .. } = &mut train_state;
    let longer = Length { epochs: Some(4), max_steps: None };
    if cursor.lies_within(longer) {
        _ = cursor.in_run_of(longer, history, &[], &mut job::Plugins::default());
    }
    _ = (cursor.is_at_end(), job::schedule().evaluates_before(cursor));
    job::schedule().froze_as(&[Default::default()], &train_state);
    job::run(train_state, |_| {});
    true
}
