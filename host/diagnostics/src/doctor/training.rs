//! Short training runs of this binary, on synthetic images.

use std::fs;
use std::path::Path;

use trainer_base::limits::Time;
use trainer_base::{Limits, process};
use trainer_checkpoint::RunView;
use trainer_core::{Error, Key, Result, ensure};
use trainer_cuda::{Finding, Gpu, Libraries};
use trainer_graph::Precision;
use trainer_telemetry::{Event, Record};

use super::report;
use super::report::{Report, Status};

const CONFIG: &str = include_str!("run.toml");
const SAMPLES: u64 = 280;
const PIXELS: u64 = 64;
const CLASSES: u64 = 4;
/// The config's micro-batches. A further rank would be idle.
const MOST_RANKS: usize = 7;
/// A pixel that rounding moves across a ReLU's kink changes all later steps a little, and bf16 moves
/// a loss by about a tenth of this.
const TOLERANCE: f64 = 1e-2;

struct Runs<'a> {
    folder: &'a Path,
    seed: u32,
    timeout: Time,
}

#[derive(PartialEq)]
struct Outcome {
    losses: Vec<f64>,
    weights: String,
}

pub fn check(
    report: &mut Report,
    gpus: &[Gpu],
    nccl: &Finding,
    seed: u32,
    timeout: Time,
) -> Result<()> {
    let folder = tempfile::Builder::new().prefix("trainer-doctor-").tempdir()?;
    let runs = Runs { folder: folder.path(), seed, timeout };
    runs.prepare()?;
    let on_cpu = runs.train("cpu", 1, Precision::F32).map_err(|it| it.at("training on the CPU"))?;

    let mut alone = None;
    for &precision in gpus[0].precisions() {
        let (name, train) =
            (format!("training in {precision}"), || runs.train("cuda", 1, precision));
        let first = match train() {
            Ok(first) => first,
            Err(why) => {
                report.add(&name, Err(why));
                continue;
            }
        };
        report.add(&format!("{name}, twice"), train().and_then(|again| same(&again, &first)));
        report.add(&format!("{name}, against the CPU"), follows(&first, &on_cpu));
        if precision == Precision::F32 {
            alone = Some(first);
        }
    }

    // Ranks begin with an all-reduce whose answer is known, and another answer is a fault.
    let ranks = gpus.len().clamp(2, MOST_RANKS);
    let sharing = Libraries(Vec::from_iter(nccl.usable().cloned())).allow_sharing();
    let skipped = |why: String| report::Outcome::new(Status::Skipped, why);
    let outcome = match (alone, nccl.usable(), sharing) {
        (None, ..) => skipped("one rank has failed".into()),
        (_, None, _) => skipped(nccl.to_string()),
        (.., Err(why)) if ranks > gpus.len() => skipped(format!("there is one GPU; {why}")),
        (Some(alone), ..) => {
            runs.train("cuda", ranks, Precision::F32).and_then(|all| same(&all, &alone)).into()
        }
    };
    report.add(&format!("a known all-reduce and training on {ranks} ranks"), outcome);
    Ok(())
}

fn same(found: &Outcome, expected: &Outcome) -> Result<String> {
    ensure!(found == expected, "the bits differ from those of the first run");
    Ok("the same bits".into())
}

fn follows(found: &Outcome, expected: &Outcome) -> Result<String> {
    let mut worst = 0f64;
    for (step, (found, expected)) in (1..).zip(found.losses.iter().zip(&expected.losses)) {
        let difference = (found / expected - 1.0).abs();
        ensure!(difference <= TOLERANCE, "step {step} has loss {found}, and on the CPU {expected}");
        worst = worst.max(difference);
    }
    Ok(format!("{} losses within {worst:.0e}", found.losses.len()))
}

impl Runs<'_> {
    /// Each class is a picture of its own, under noise.
    fn prepare(&self) -> Result<()> {
        let key = Key(self.seed.into());
        let mut table: String = (0..PIXELS).map(|pixel| format!("p{pixel},")).collect();
        table += "class\n";
        for sample in 0..SAMPLES {
            let class = sample % CLASSES;
            let (picture, noise) = (key.named("class").at(class), key.named("noise").at(sample));
            table.extend(
                (0..PIXELS).map(|at| format!("{},", picture.uniform(at) + noise.normal(at))),
            );
            table += &format!("{class}\n");
        }
        fs::write(self.folder.join("images.csv"), table)?;
        Ok(fs::write(self.folder.join("trainer.toml"), CONFIG)?)
    }

    /// A fault fails the check, even one that the run survives.
    fn train(&self, device: &str, ranks: usize, precision: Precision) -> Result<Outcome> {
        let mut command = process::this_program();
        let words = format!(
            "--device {device} --ranks {ranks} --threads 1 --set seed={} --set train.precision={}",
            self.seed, precision
        );
        command.args(words.split(' ')).args(["--out", "out", "--overwrite"]);
        // Alone, even if a launcher has started the doctor.
        command.args(["--nodes", "1"]).env_remove("TRAINER_COORDINATOR");
        let output =
            process::output(command.current_dir(self.folder), (self.timeout, "--timeout"))?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "the run ended with {}:\n{}", output.status, said.trim());

        let (folder, mut losses) =
            (RunView::new(&self.folder.join("out"), &Limits::default()), Vec::new());
        let (mut lines, mut has_fault) = (folder.follow_events()?, false);
        while lines.read_some(|_, line| match Record::parse(line).map(|record| record.event) {
            Some(Event::Step(step)) => losses.push(step.loss.unwrap_or(f64::NAN)),
            Some(Event::Fault(_)) => has_fault = true,
            _ => {}
        })? {}
        ensure!(!has_fault, "the run had a fault:\n{}", said.trim());
        let weights = folder.summary()?.and_then(|summary| summary.weights_sha256);
        Ok(Outcome { losses, weights: weights.ok_or_else(|| Error::new("it left no weights"))? })
    }
}
