//! Short runs of this very binary, on made-up images.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::Value;
use trainer_core::{Error, Key, Result, bail, ensure};
use trainer_cuda::Survey;
use trainer_graph::Precision;

use super::examination::Examiner;
use crate::backend::{may_share_gpus, precisions};

const CONFIG: &str = include_str!("run.toml");
const SAMPLES: u64 = 280;
const PIXELS: u64 = 64;
const CLASSES: u64 = 4;
/// The config's micro-batches. A further rank would be idle.
const MOST_RANKS: usize = 7;
/// A pixel that rounding moves across a ReLU's kink changes all later steps a little.
const TOLERANCE: f64 = 1e-2;

struct Runs<'a> {
    folder: &'a Path,
    seed: u32,
}

#[derive(PartialEq)]
struct Outcome {
    losses: Vec<f64>,
    weights: String,
}

pub fn check(examiner: &mut Examiner, survey: &Survey, seed: u32, folder: &Path) {
    let runs = Runs { folder, seed };
    let on_cpu = || runs.prepare().and_then(|()| runs.train("cpu", 1, Precision::F32));
    let Some(on_cpu) = examiner.attempt("training on the CPU", on_cpu) else { return };

    let mut alone = None;
    for &precision in precisions(&survey.gpus[0]) {
        let name = format!("training in {precision}");
        let Some(first) = examiner.attempt(&name, || runs.train("cuda", 1, precision)) else {
            // The rest would fail as slowly, and the operations will say more.
            break;
        };
        examiner
            .check(&format!("{name}, twice"), || same(&runs.train("cuda", 1, precision)?, &first));
        if precision == Precision::F32 {
            examiner.check(&format!("{name}, against the CPU"), || follows(&first, &on_cpu));
            alone = Some(first);
        }
    }

    // Ranks begin with a reduction whose answer is known, and another answer is a fault.
    let ranks = survey.gpus.len().clamp(2, MOST_RANKS);
    let name = format!("a known reduction and training on {ranks} ranks");
    match (alone, &survey.nccl.found) {
        (None, _) => examiner.skip(&name, "one rank has failed"),
        (_, Err(why)) => examiner.skip(&name, why),
        _ if ranks > survey.gpus.len() && !may_share_gpus() => {
            examiner.skip(&name, "there is one GPU; NCCL_MULTI_RANK_GPU_ENABLE=1 shares it");
        }
        (Some(alone), _) => {
            examiner.check(&name, || same(&runs.train("cuda", ranks, Precision::F32)?, &alone));
        }
    }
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
        let mut command = Command::new("/proc/self/exe");
        let words = format!(
            "--device {device} --ranks {ranks} --threads 1 --set seed={} --set train.precision={}",
            self.seed, precision
        );
        command.arg0("trainer").args(words.split(' ')).args(["--out", "out", "--overwrite"]);
        // Alone, even if a launcher has started the doctor.
        command.args(["--nodes", "1"]).env_remove("TRAINER_COORDINATOR");
        // SAFETY: the call is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let output = command.current_dir(self.folder).stdin(Stdio::null()).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "the run ended with {}:\n{}", output.status, said.trim());

        let read = |name: &str| fs::read_to_string(self.folder.join("out").join(name));
        let mut losses = Vec::new();
        for line in read("events.jsonl")?.lines() {
            let event: Value = serde_json::from_str(line)?;
            match event["event"].as_str() {
                Some("step") => losses.push(event["loss"].as_f64().unwrap_or(f64::NAN)),
                Some("fault") => bail!("the run had a fault:\n{}", said.trim()),
                _ => {}
            }
        }
        let summary: Value = serde_json::from_str(&read("summary.json")?)?;
        let weights = summary["weights_sha256"].as_str().map(str::to_owned);
        Ok(Outcome { losses, weights: weights.ok_or_else(|| Error::new("it left no weights"))? })
    }
}
