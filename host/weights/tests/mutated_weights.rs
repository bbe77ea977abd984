//! No change to a `torch.save` file makes its reader panic, or gets past a checksum.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use trainer_base::limits::Limits;
use trainer_core::graph::{CheckedGraph, Init, Node, Variable, VariableKind};
use trainer_core::{Form, Key, Objective};
use trainer_graph::{Layout, Slot};
use trainer_weights::Pretrained;

const MUTANTS: u64 = 5000;
const SAVE: &str = r#"
import argparse, torch

values = torch.arange(40.0)
state = torch.nn.Module().state_dict()
state.update(a=values[3:27].view(4, 2, 3).permute(1, 2, 0), b=torch.nn.Parameter(values[::8].half()))
saved = {"args": argparse.Namespace(tags={1}), "nets": [state], "module": torch.nn.ReLU()}
torch.save(saved, "checked")
torch.save(saved, "framed", pickle_protocol=5, _use_new_zipfile_serialization=False)
torch.save(saved | {"module": 0}, "legacy", _use_new_zipfile_serialization=False)
torch.serialization.set_crc32_options(False)
torch.save(saved, "unchecked")
"#;

fn layout() -> Layout {
    let mut graph = CheckedGraph::new(Vec::new());
    for (name, shape) in [("a", vec![2, 3, 4]), ("b", vec![5])] {
        let (kind, init) = (VariableKind::Parameter, Init::Constant(0.0));
        graph.push(Node::Variable(Variable { name: name.into(), kind, shape, init })).unwrap();
    }
    Layout::new(&graph, &Objective::new(Form::Graph).term("loss", 1.0, "count")).unwrap()
}

fn load(path: &Path, layout: &Layout) -> Option<Vec<f32>> {
    let setting: Pretrained = serde_json::from_value(json!({"path": "", "key": "nets.0"})).unwrap();
    let mut state = vec![0.0; layout.variables_len()];
    let mut take = |slot: &Slot, values: &[f32]| {
        state[slot.range()].copy_from_slice(values);
        Ok(())
    };
    setting.load(path, layout, &mut take, Limits::default().io).ok().map(|_| state)
}

fn mutated(mut bytes: Vec<u8>, seed: u64) -> Vec<u8> {
    let mut random = Key(seed).stream();
    for _ in 0..=random.below(3) {
        let [at, other] = [(); 2].map(|()| random.below(bytes.len() as u64) as usize);
        let end = bytes.len().min(at + 1 + random.below(8) as usize);
        match random.below(8) {
            0 => bytes.truncate(end),
            1 => bytes.insert(at, bytes[other]),
            2 => bytes[at..end].fill(0xff),
            3 => bytes[at..end].fill(0),
            4 => bytes[at] ^= 1 << random.below(8),
            5 => bytes[at] = random.bits() as u8,
            _ => bytes[at] = bytes[other],
        }
    }
    bytes
}

#[test]
fn mutants_are_refused_or_loaded() {
    let (folder, layout) = (tempfile::tempdir().unwrap(), layout());
    let python = std::env::var_os("TRAINER_TEST_PYTHON").expect("`./x test` sets up PyTorch");
    let saved = Command::new(python).args(["-c", SAVE]).current_dir(&folder).output().unwrap();
    assert!(saved.status.success(), "{}", String::from_utf8_lossy(&saved.stderr));

    let a = (0..24).map(|nth| 3 + nth / 4 + nth % 4 * 6);
    let expected: Vec<_> = a.chain((0..40).step_by(8)).map(|value| value as f32).collect();
    for name in ["checked", "unchecked", "legacy", "framed"] {
        let path = folder.path().join(name);
        assert_eq!(load(&path, &layout).as_ref(), Some(&expected), "{name}");
        let (whole, mut refused) = (fs::read(&path).unwrap(), 0);
        for seed in 0..MUTANTS {
            // Some file systems flush a file that is written over.
            fs::remove_file(&path).unwrap();
            fs::write(&path, mutated(whole.clone(), seed)).unwrap();
            match load(&path, &layout) {
                Some(state) => assert!(name != "checked" || state == expected, "seed {seed}"),
                None => refused += 1,
            }
        }
        assert!((MUTANTS / 4..MUTANTS).contains(&refused), "{name}: {refused} were refused");
    }
}
