//! `trainer doctor`: what this machine has, and whether its GPUs can be trusted.

mod cases;
mod examination;
mod operations;
mod timings;
mod training;
mod trial;

use std::path::Path;
use std::process::ExitCode;

use bytesize::ByteSize;
use trainer_base::text::printable;
use trainer_base::watch::wall_clock;
use trainer_core::{Key, Result};
use trainer_cuda::{Settings, Survey};

use self::examination::Examiner;
pub use self::operations::arithmetic_hash;
use crate::backend::precisions;
use crate::cli::{Device, Doctor};
use crate::tool::say;
use crate::{BAD_INPUT, FAULT};

pub fn main(args: Doctor) -> ExitCode {
    ExitCode::from(examination::run(move |examiner, folder| examine(&args, examiner, folder)))
}

fn examine(args: &Doctor, examiner: &mut Examiner, folder: &Path) -> u8 {
    examiner.begin("looking for GPUs");
    let survey = Survey::take();
    list(&survey);
    let lacking = survey.lacking(1);
    if args.device != Device::Cuda {
        match lacking {
            Some(why) => say(format_args!("\nTraining would use the CPU, since {why}")),
            None => {
                say("\nTraining would use the GPUs; `trainer doctor --device cuda` checks them")
            }
        }
        return 0;
    }
    if let Some(why) = lacking {
        eprintln!("error: --device cuda: {}", printable(&why));
        return BAD_INPUT;
    }

    let now = wall_clock();
    let seed = args.seed.unwrap_or(now.subsec_nanos());
    let (key, setups) = (Key(seed.into()), setups(&survey));
    // First, since a GPU in exclusive mode serves no other process once this one has used it.
    say(format_args!("\nTraining (--seed {seed})"));
    training::check(examiner, &survey, seed, folder);
    say("\nOperations, forward and backward, against the CPU");
    operations::check(examiner, &setups, key);
    match &survey.nccl.found {
        Ok(_) => examiner.check("a known answer through NCCL", || loop_back(setups[0], key)),
        Err(why) => examiner.skip("a known answer through NCCL", why),
    }
    if !examiner.has_failed() {
        say("\nMilliseconds for forward and backward");
        timings::print(examiner, &setups, key);
    }
    examiner.conclude();
    if examiner.has_failed() { FAULT } else { 0 }
}

fn list(survey: &Survey) {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    say(format_args!("trainer {}", env!("CARGO_PKG_VERSION")));
    say(format_args!("{:<19}{cores} cores, {}", "CPU", trainer_cpu::instruction_set()));
    for library in survey.libraries() {
        let (Ok(text) | Err(text)) = &library.found;
        say(format_args!("{:<19}{text}", library.name.trim_start_matches("the ")));
    }
    for (nth, gpu) in survey.gpus.iter().enumerate() {
        let (major, minor) = (gpu.architecture / 10, gpu.architecture % 10);
        let (name, memory) = (&gpu.name, ByteSize(gpu.memory as u64));
        say(format_args!("GPU {nth:<15}{name}, compute capability {major}.{minor}, {memory}"));
    }
}

/// Each way in which the first GPU can compute. The first is float32, with cuDNN if it is there.
fn setups(survey: &Survey) -> Vec<Settings> {
    let with_cudnn = [true, false].into_iter().skip(usize::from(survey.cudnn.found.is_err()));
    let setups = with_cudnn.flat_map(|uses_cudnn| {
        precisions(&survey.gpus[0]).iter().map(move |&precision| Settings {
            ordinal: 0,
            precision,
            uses_cudnn,
            has_peers: false,
            is_exact: true,
            limits: Default::default(),
        })
    });
    setups.collect()
}

fn loop_back(settings: Settings, key: Key) -> Result<String> {
    let trial = trial::Trial::new(&cases::linear(64), key)?;
    trainer_cuda::loop_back(&mut trial.on_gpu(settings)?).map(|()| "one rank, to itself".into())
}
