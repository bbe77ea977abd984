//! ONNX's own node test cases, through the `onnx` plugin's conversion and the engine.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use serde::Deserialize;
use serde_json::json;
use trainer_core::graph::CheckedGraph;
use trainer_core::{Batch, DType, Description, Elements, Mode, Named, Result, Tensor};
use trainer_graph::LossSource;
use trainer_onnx::Onnx;
use trainer_sdk::graph::Graph;
use trainer_sdk::{Model, testing};

use crate::support::{Harness, KEY};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
/// ONNX has no numbers to compare for these, so tests/suite/onnx has cases of its own.
const WITHOUT_CASES: [&str; 6] = [
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "SequenceAt",
    "SplitToSequence",
];
const DAMAGED_COPIES: usize = 20;

static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| Path::new(env!("CARGO_TARGET_TMPDIR")).join("onnx-cases"));
static CASES: LazyLock<Vec<Case>> = LazyLock::new(cases);

#[derive(Deserialize)]
struct Case {
    name: String,
    operators: Vec<String>,
    inputs: Named<Numbers>,
    outputs: Named<Numbers>,
    /// Relative and absolute.
    tolerance: [f32; 2],
}

#[derive(Deserialize)]
struct Numbers {
    dtype: DType,
    shape: Vec<usize>,
    numbers: Vec<i64>,
}

impl Numbers {
    fn tensor(&self) -> Tensor {
        let all = self.numbers.iter();
        let elements = match self.dtype {
            DType::Float32 => Elements::Float32(all.map(|&it| f32::from_bits(it as u32)).collect()),
            DType::Int64 => Elements::Int64(all.copied().collect()),
            DType::Uint8 => Elements::Uint8(all.map(|&it| it as u8).collect()),
        };
        Tensor { shape: self.shape.clone(), elements }
    }
}

fn cases() -> Vec<Case> {
    fs::create_dir_all(&*FOLDER).unwrap();
    let python = env::var_os("TRAINER_TEST_PYTHON").expect("`./x test` sets up ONNX for this test");
    let mut command = Command::new(python);
    command.arg(format!("{ROOT}/tests/engine/fixtures/onnx_cases.py")).arg(&*FOLDER);
    let output = command.args(trainer_onnx::operators()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

impl Case {
    fn file(&self, form: &str) -> Vec<u8> {
        fs::read(FOLDER.join(format!("{}.{form}.onnx", self.name))).unwrap()
    }

    fn batch(&self) -> Batch {
        let tensors = self.inputs.iter().map(|(name, it)| (name.clone(), it.tensor())).collect();
        Batch { tensors, ..Batch::default() }
    }

    fn convert(&self, file: Vec<u8>) -> Result<CheckedGraph> {
        testing::put_file("case.onnx", file);
        let config = testing::config(&json!({ "path": "case.onnx" }))?;
        let mode = if self.name.contains("training") { Mode::Train } else { Mode::Evaluate };
        let graph = Graph::new(mode, self.batch().types());
        Onnx::open(config, &Description::default())?.build(&graph).map(|()| graph.finish())
    }

    /// The outputs, or the plugin's error.
    fn run(&self, form: &str) -> Result<Vec<Tensor>> {
        let (graph, batch) = (self.convert(self.file(form))?, self.batch());
        let names: Vec<_> = graph.output_types().into_iter().map(|(name, _)| name).collect();
        let mut harness = Harness::plain(&graph);
        let plan = harness.plan_fetching(&graph, LossSource::None, &names);
        harness.device.forward(&plan, &batch, KEY).expect(&self.name);
        Ok(names.iter().map(|name| harness.device.fetch(&plan, name).unwrap()).collect())
    }

    /// Its expected outputs hold NumPy's draws.
    fn is_random(&self) -> bool {
        let drops = self.name.starts_with("test_training_dropout") && !self.name.contains("zero");
        drops || self.operators.iter().any(|name| name.starts_with("Random"))
    }

    fn is_answered_by(&self, outputs: &[Tensor]) -> bool {
        let [relative, absolute] = self.tolerance;
        let is_close = |(ours, theirs): (&f32, &f32)| {
            let is_same = ours == theirs || ours.is_nan() && theirs.is_nan();
            is_same
                || theirs.is_finite() && (ours - theirs).abs() <= absolute + relative * theirs.abs()
        };
        let agrees = |(ours, theirs): (&Tensor, Tensor)| match (ours.values(), theirs.values()) {
            _ if ours.tensor_type() != theirs.tensor_type() => false,
            _ if self.is_random() => true,
            (Ok(ours), Ok(theirs)) => ours.iter().zip(theirs).all(is_close),
            _ => *ours == theirs,
        };
        let expected = self.outputs.iter().map(|(_, it)| it.tensor());
        outputs.len() == expected.len() && outputs.iter().zip(expected).all(agrees)
    }
}

#[test]
fn each_case_of_a_claimed_operator_passes_or_is_refused_as_the_manual_counts() {
    let (cases, mut wrong) = (&*CASES, Vec::new());
    let (mut passed, mut random, mut refused) = (Vec::new(), 0, 0);
    for case in cases {
        // With every input a constant, the plugin computes what it can by itself.
        let [live, known] = ["live", "known"].map(|form| case.run(form));
        for outcome in [&live, &known] {
            match outcome {
                Ok(outputs) if case.is_answered_by(outputs) => {}
                Err(error) if live.is_err() && error.message.contains("not supported") => {}
                other => wrong.push(format!("{}: {:.300}", case.name, format!("{other:?}"))),
            }
        }
        match live {
            Ok(_) if case.is_random() => random += 1,
            Ok(_) => passed.push(case),
            Err(error) => {
                println!("{} is refused: {error}", case.name);
                refused += 1;
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));

    let claimed: BTreeSet<_> = trainer_onnx::operators().collect();
    let tested = passed.iter().flat_map(|case| &case.operators).map(String::as_str).collect();
    assert_eq!(Vec::from_iter(claimed.difference(&tested).copied()), WITHOUT_CASES);

    let manual = fs::read_to_string(format!("{ROOT}/docs/onnx.md")).unwrap().replace('\n', " ");
    let facts = [
        format!("These {} operators", claimed.len()),
        format!(": {}.", Vec::from_iter(claimed).join(", ")),
        format!("has {} cases", cases.len()),
        format!("| {} | Pass", passed.len()),
        format!("| {random} | Draw"),
        format!("| {refused} | Are refused"),
    ];
    assert!(facts.iter().all(|fact| manual.contains(fact)), "docs/onnx.md must say {facts:#?}");
}

#[test]
#[ignore = "slow tier"]
fn a_damaged_file_gives_a_graph_or_a_message() {
    let (mut random, mut outcomes) = (KEY.stream(), [0; 2]);
    for (case, form) in CASES.iter().flat_map(|case| ["live", "known"].map(|form| (case, form))) {
        let file = case.file(form);
        for _ in (0..DAMAGED_COPIES).filter(|_| file.len() < 2000) {
            let mut damaged = file.clone();
            let byte = &mut damaged[random.below(file.len() as u64) as usize];
            *byte = [0, 0x7f, 0xff, byte.wrapping_add(1), *byte ^ 3][random.below(5) as usize];
            outcomes[usize::from(case.convert(damaged).is_ok())] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > 5000), "{outcomes:?}");
}
