use std::fs::{self, File};
use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::json;
use tempfile::TempDir;
use trainer_base::Limits;
use trainer_checkpoint::RunView;
use trainer_sandbox::{BLOCK, FileDigests, FileName, Grants, OpenFile, Version};

use super::record::{Part, Share};
use super::{Entry, FailedSample, Identity, Places};

const SIZE: u64 = 3 * BLOCK;

/// A run whose first step has read block 0 of its one file, and whose second has read block 1.
struct Run {
    folder: TempDir,
    data: PathBuf,
    entries: Vec<Entry>,
}

fn name() -> FileName {
    serde_json::from_value(json!({"table": "data.train", "origin": 0, "rest": "/a.bin"})).unwrap()
}

impl Run {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let data = folder.path().join("a.bin");
        fs::write(&data, vec![7; SIZE as usize]).unwrap();
        let file = OpenFile::open(&data, Limits::default().io).unwrap();
        let version = Version::of(&data.metadata().unwrap());
        let entries = [0, 1].map(|block| {
            let blocks = vec![(block, file.digest(block, SIZE, &[]).unwrap())];
            let files = vec![FileDigests { file: name(), version, may_grow: false, blocks }];
            Entry::Read { step: block + 1, files }
        });
        Self { folder, data, entries: entries.into() }
    }

    fn set_byte(&self, at: u64, value: u8) {
        let mut bytes = fs::read(&self.data).unwrap();
        bytes[at as usize] = value;
        fs::write(&self.data, bytes).unwrap();
        File::open(&self.data).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }

    fn changes_up_to(&self, step: u64) -> Vec<String> {
        let (mut bytes, path, limits) = (Vec::new(), self.folder.path(), Limits::default());
        self.entries.iter().for_each(|entry| entry.append_to(&mut bytes));
        fs::write(path.join("digests.bin"), bytes).unwrap();
        let grants = Grants { origins: vec![path.into()], ..Grants::default() };
        let places = Places([("data.train".into(), grants)].into());
        Identity::read(&RunView::new(path, &limits), step).unwrap().verify(&places, limits.io)
    }
}

#[test]
fn the_same_bytes_with_another_time_are_the_same_data() {
    let run = Run::new();
    run.set_byte(0, 7);
    assert_eq!(run.changes_up_to(2), [""; 0]);
}

#[test]
fn only_the_blocks_that_committed_steps_read_count() {
    let run = Run::new();
    run.set_byte(2 * BLOCK, 8);
    assert_eq!(run.changes_up_to(2), [""; 0]);
    run.set_byte(BLOCK, 8);
    assert_eq!(run.changes_up_to(1), [""; 0]);
    let named = format!("{}, which data.train reads, has changed", run.data.display());
    assert_eq!(run.changes_up_to(2), [named]);
}

#[test]
fn a_missing_file_is_named() {
    let run = Run::new();
    fs::remove_file(&run.data).unwrap();
    assert!(run.changes_up_to(2)[0].ends_with("a.bin, which data.train reads, is gone"));
}

#[test]
fn the_bytes_of_a_failed_sample_may_be_repaired_but_not_their_neighbours() {
    let mut run = Run::new();
    let part = Part { file: name(), share: Share::Bytes(10, vec![7; 4]), indexed_size: None };
    run.entries.push(Entry::Failed(FailedSample { set: 0, index: 0, parts: vec![part] }));
    run.set_byte(13, 8);
    assert_eq!(run.changes_up_to(2), [""; 0]);
    run.set_byte(14, 8);
    assert_eq!(run.changes_up_to(2).len(), 1);
}
