//! Checks each kernel of a plan against the CPU before it first runs, and caches the passes.

mod attention;
mod chain;
mod library;
mod small;
mod terms;

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use trainer_base::cache::CompileCache;
use trainer_base::limits::CACHED_PLANS;
use trainer_base::text::counted;
use trainer_base::watch::{blocking, note_progress};
use trainer_core::{Key, Result};
use trainer_cuda::{Cuda, Driver, Libraries, Library};
use trainer_graph::{Instruction, Kernel, Method, Plan, PlanCache};

use self::library::LibraryCall;
use crate::{Failure, cases, operations};

/// A shorter check is not worth a line.
const NOTICEABLE: Duration = Duration::from_millis(500);

/// For one device.
pub struct FirstUse {
    /// Its entries are for this build, GPU, driver and set of libraries.
    cache: Option<CompileCache>,
    /// Digests of what the checks were of.
    passed: HashSet<[u8; 32]>,
    plans: PlanCache<u64, ()>,
    methods: Vec<Method>,
    /// How many it has made, and not remembered.
    checks: usize,
}

impl FirstUse {
    pub fn new(gpu: &Cuda, libraries: &Libraries, methods: Vec<Method>) -> Result<Self> {
        let (io, driver) = (gpu.settings().limits.io, Driver::get()?);
        let mut files = vec!["/proc/self/exe".into(), driver.path.clone()];
        let stamp = |file: &Path| file.metadata().map(|it| (it.len(), it.mtime(), it.mtime_nsec()));
        let stamps: Vec<_> = blocking("looking at NVIDIA's libraries", io, || {
            files.extend(libraries.for_compute().flat_map(Library::files));
            files.iter().map(|file| stamp(file).ok()).collect()
        });
        let versions: Vec<_> = libraries.for_compute().map(|it| &it.version.0).collect();
        let identity = (&files[1..], stamps, versions, driver.cuda, gpu.gpu().uuid);
        Ok(Self {
            cache: CompileCache::open(identity, io),
            passed: HashSet::new(),
            plans: PlanCache::new(CACHED_PLANS),
            methods,
            checks: 0,
        })
    }

    /// It overwrites the results of the device's last pass.
    pub fn check(&mut self, gpu: &mut Cuda, plan: &Plan) -> Result<(), Failure> {
        if self.plans.get(&plan.id()).is_some() {
            return Ok(());
        }
        let (started, before) = (Instant::now(), self.checks);
        for (task, epilogue) in plan.parts().into_iter().flat_map(Instruction::with_epilogues) {
            epilogue
                .into_iter()
                .try_for_each(|it| self.check_own(gpu, it).map_err(|failure| failure.of(it)))?;
            self.check_task(gpu, task, epilogue).map_err(|failure| failure.of(task))?;
        }
        let methods = self.methods.iter().filter(|_| plan.backward().is_some());
        for case in Vec::from_iter(methods.map(cases::optimizer)) {
            let compare = || operations::compare(&case, gpu.settings(), Key(0)).map(drop);
            self.once(&case.name, compare).map_err(|failure| failure.of(&case.name))?;
        }
        self.plans.insert(plan.id(), ());
        if self.checks > before {
            let checks = counted(self.checks - before, "check", "checks");
            let line = format!("the GPU's new kernels agree with the CPU in {checks}");
            match started.elapsed() {
                time if time < NOTICEABLE && before > 0 => tracing::debug!("{line}"),
                time => tracing::info!("{line} ({time:.1?}, once)"),
            }
        }
        Ok(())
    }

    fn check_task(
        &mut self,
        gpu: &mut Cuda,
        task: &Instruction,
        epilogue: Option<&Instruction>,
    ) -> Result<(), Failure> {
        let Some(call) = LibraryCall::new(task, epilogue) else { return self.check_own(gpu, task) };
        // The kernels that make its inputs and pick its outputs come first, so that they are not
        // blamed on the library.
        call.helpers().iter().try_for_each(|helper| self.check_own(gpu, helper))?;
        let launches = gpu.launches(call.tasks())?;
        // A call's kind has its precision.
        let algorithms: Vec<_> = launches.iter().map(|it| (&it.kind, &it.algorithm)).collect();
        let subject = format!("{} {algorithms:?}", call.subject());
        self.once(&subject, || call.check(gpu, &launches))
    }

    fn check_own(&mut self, gpu: &mut Cuda, task: &Instruction) -> Result<(), Failure> {
        let checks = small_checks(task);
        checks.iter().try_for_each(|check| self.once(&check.subject(), || check.run(gpu)))
    }

    fn once(
        &mut self,
        subject: &str,
        check: impl FnOnce() -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let digest: [u8; 32] = Sha256::digest(subject).into();
        if self.passed.contains(&digest) {
            return Ok(());
        }
        if self.cache.as_ref().and_then(|cache| cache.get(&digest)).is_none() {
            check()?;
            self.checks += 1;
            self.cache.iter().for_each(|cache| cache.mark(&digest));
        }
        note_progress();
        self.passed.insert(digest);
        Ok(())
    }
}

/// The tasks that are run in place of this one.
pub fn trials(task: &Instruction, epilogue: Option<&Instruction>) -> Vec<Vec<Instruction>> {
    let own = |task| small_checks(task).into_iter().map(|check| vec![check.task().clone()]);
    let first = LibraryCall::new(task, epilogue)
        .map_or_else(|| own(task).collect(), |call| vec![call.tasks().to_vec()]);
    first.into_iter().chain(epilogue.into_iter().flat_map(own)).collect()
}

impl Failure {
    fn of(self, operation: impl ToString) -> Self {
        let operation = operation.to_string();
        match self {
            Self::Mismatch(how) => Self::Mismatch(format!("the GPU gets {operation} wrong: {how}")),
            Self::Device(error) if error.message.starts_with(&operation) => Self::Device(error),
            Self::Device(error) => Self::Device(error.at(format_args!("checking {operation}"))),
        }
    }
}

/// Whether two numbers are the same but for `allowed`.
fn is_close(found: f32, expected: f32, allowed: f32) -> bool {
    match expected.is_finite() {
        true => (found - expected).abs() <= allowed,
        false => found == expected || found.is_nan() && expected.is_nan(),
    }
}

/// Those that cover the kernels of a task, in the order in which they rely on each other.
fn small_checks(task: &Instruction) -> Vec<small::Check> {
    match &task.kernel {
        Kernel::Chain(it) => chain::checks(task, it),
        _ => vec![small::of_kernel(task)],
    }
}

/// One output of a library's call, as the CPU works it out.
struct Sample {
    output: usize,
    at: usize,
    expected: f32,
    /// What its error is measured against.
    scale: f32,
}
