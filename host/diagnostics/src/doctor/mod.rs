//! `trainer doctor`: what this machine has, and whether its GPUs can be trusted.

mod checks;
mod listing;
mod report;
mod training;
mod worker;

use clap::ValueEnum;
use trainer_base::command::FAULT;
use trainer_base::{ConfigError, Limits, wall_clock};
use trainer_cuda::LibraryKind;
use trainer_setup::{Device, libraries};

use self::checks::Suite;
use self::report::Report;
pub use self::worker::serve;
use crate::args::{DoctorArgs, DoctorPart};

pub fn main(args: &DoctorArgs) -> Result<u8, ConfigError> {
    let (survey, mut report) = (libraries::survey(&Limits::default()), Report::new(args.json));
    listing::show(&survey, args.json);
    let libraries = survey.libraries(true).or_else(|_| survey.libraries(false));
    if args.device != Device::Cuda {
        report.heading(match libraries {
            Ok(_) => {
                "Training would use the GPUs; `trainer doctor --device cuda` checks them".into()
            }
            Err(why) => format!("Training would use the CPU, since {why}"),
        });
        return Ok(0);
    }
    let libraries = libraries.map_err(|why| ConfigError::new("--device cuda", why))?;
    let driver = survey.driver.as_ref().expect("libraries are given only with a driver");

    let seed = args.seed.unwrap_or(wall_clock().subsec_nanos());
    let is_wanted = |part: &&DoctorPart| args.only.is_empty() || args.only.contains(part);
    for &part in DoctorPart::value_variants().iter().filter(is_wanted) {
        let suite = Suite { part, gpu: driver.gpus[0].clone(), libraries: libraries.clone(), seed };
        report.heading(match part {
            DoctorPart::Operations => {
                format!("Operations, forward and backward, against the CPU (--seed {seed})")
            }
            DoctorPart::Training => format!("Training (--seed {seed})"),
            DoctorPart::Peaks => "Peaks".into(),
            DoctorPart::Timings => "Forward and backward".into(),
        });
        let done = match part {
            DoctorPart::Training => {
                let nccl = survey.finding(LibraryKind::Nccl);
                training::check(&mut report, &driver.gpus, nccl, seed, args.timeout)
            }
            _ => worker::run(&suite, args.timeout.0, &mut report),
        };
        if let Err(why) = done {
            report.add("starting the checks", Err(why));
        }
    }
    Ok(if report.conclude() { 0 } else { FAULT })
}
