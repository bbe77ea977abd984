//! The checks that use the GPU directly.

use serde::{Deserialize, Serialize};
use trainer_core::{Key, Result};
use trainer_cuda::{Gpu, Libraries, LibraryKind, Settings};
use trainer_kernel_checks::{Failure, cases, operations, timings};

use super::report::{Outcome, Status};
use crate::args::DoctorPart;

/// All that a list of checks follows from.
#[derive(Serialize, Deserialize)]
pub struct Suite {
    pub part: DoctorPart,
    pub gpu: Gpu,
    pub libraries: Libraries,
    pub seed: u32,
}

pub struct Check {
    pub name: String,
    pub run: Box<dyn FnOnce() -> Result<Outcome, Failure>>,
}

fn check(name: impl ToString, run: impl FnOnce() -> Result<Outcome, Failure> + 'static) -> Check {
    Check { name: name.to_string(), run: Box::new(run) }
}

fn passed(remark: impl ToString) -> Outcome {
    Outcome::new(Status::Passed, remark)
}

impl Suite {
    pub fn checks(&self) -> Result<Vec<Check>> {
        Ok(match self.part {
            DoctorPart::Operations => self.operations()?,
            DoctorPart::Peaks => self.peaks(),
            DoctorPart::Timings => self.timings(),
            DoctorPart::Training => Vec::new(),
        })
    }

    /// In each precision, with cuDNN if it is there. The first is float32.
    fn setups(&self) -> Vec<Settings> {
        let uses_cudnn = self.libraries.get(LibraryKind::Cudnn).is_some();
        let setup = |&precision| Settings { precision, uses_cudnn, ..Settings::default() };
        self.gpu.precisions().iter().map(setup).collect()
    }

    fn operations(&self) -> Result<Vec<Check>> {
        let (mut setups, key, mut checks) = (self.setups(), Key(self.seed.into()), Vec::new());
        let first = setups[0];
        setups.extend(self.setups().iter().map(|&it| Settings { uses_cudnn: false, ..it }));
        for case in cases::all() {
            for setup in operations::distinct_setups(&case, &self.gpu, &setups)? {
                let (case, mut name) = (case.clone(), case.name.clone());
                if setup.precision != first.precision {
                    name += &format!(", {}", setup.precision);
                }
                if setup.uses_cudnn != first.uses_cudnn {
                    name += ", without cuDNN";
                }
                let key = key.named(&name);
                checks.push(check(name, move || {
                    Ok(match operations::compare(&case, setup, key)? {
                        0.0 => passed("equal"),
                        worst => passed(format_args!("within {worst:.0e}")),
                    })
                }));
            }
        }
        let has_nccl = self.libraries.get(LibraryKind::Nccl).is_some();
        checks.push(check("a known answer through NCCL", move || match has_nccl {
            true => Ok(operations::loop_back(first, key).map(|()| passed("one rank, to itself"))?),
            false => Ok(Outcome::new(Status::Skipped, "NCCL cannot be used")),
        }));
        Ok(checks)
    }

    fn peaks(&self) -> Vec<Check> {
        let fastest = *self.setups().last().expect("every GPU has float32");
        let measured = |name: &str, unit: &str, rate: f64| Outcome {
            timings: [(name.to_owned(), rate / 1e12)].into(),
            ..passed(format_args!("{:.3} {unit}", rate / 1e12))
        };
        vec![
            check("copy bandwidth", move || {
                Ok(measured("terabytes_a_second", "TB/s", timings::copy_bandwidth(fastest)?))
            }),
            check(format_args!("matmul peak, {}", fastest.precision), move || {
                Ok(measured("teraflops", "TFLOP/s", timings::matmul_peak(fastest)?))
            }),
        ]
    }

    fn timings(&self) -> Vec<Check> {
        let timing = |(nth, case): (usize, cases::Case)| {
            let (setups, key) = (self.setups(), Key(self.seed.into()));
            let time = move || Ok(passed(timings::workload(nth, &setups, key)?));
            check(format_args!("time of {}", case.name), time)
        };
        cases::workloads(1).into_iter().enumerate().map(timing).collect()
    }
}
