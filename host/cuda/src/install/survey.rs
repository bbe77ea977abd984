//! Chooses one set of libraries that work, and fit each other and the driver.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use trainer_base::Limits;
use trainer_base::watch::loading;
use trainer_core::{Error, Result, bail, ensure};

use super::gpu::OLDEST_CUDA;
use super::places::{
    Place, {self},
};
use super::{Driver, Libraries, Library, LibraryKind, Probe, Version};

const NEWEST_CUDA: u32 = 13;
const TURING: u32 = 75;

/// What became of the search for one library.
#[derive(Clone)]
pub enum Finding {
    Usable(Library),
    Unusable { path: PathBuf, version: Option<Version>, why: String },
    Absent(LibraryKind),
}

impl Finding {
    pub fn usable(&self) -> Option<&Library> {
        if let Self::Usable(library) = self { Some(library) } else { None }
    }

    fn is_absent(&self) -> bool {
        matches!(self, Self::Absent(_))
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Usable(Library { version, path, .. }) => {
                write!(f, "{version} at {}", path.display())
            }
            Self::Unusable { path, version, why } => {
                version.iter().try_for_each(|version| write!(f, "{version} at "))?;
                write!(f, "{} cannot be used: {why}", path.display())
            }
            Self::Absent(kind @ (LibraryKind::Nvrtc | LibraryKind::Cublas)) => {
                write!(f, "{} (or .{OLDEST_CUDA}) is not found", kind.file(NEWEST_CUDA))
            }
            Self::Absent(kind) => write!(f, "{} is not found", kind.file(NEWEST_CUDA)),
        }
    }
}

/// In the order of [`LibraryKind::ALL`].
type Set = [Finding; 4];

pub struct Survey {
    pub driver: Result<&'static Driver>,
    findings: Set,
    /// Why the installs that would have come first were ignored.
    pub passed_over: Vec<String>,
}

impl Survey {
    /// NVRTC and cuBLAS come from the first place where both work. cuDNN and NCCL come from there
    /// too, unless it has none, as a toolkit has not: then from the next place that has.
    pub fn take(limits: &Limits, probe: impl FnMut(&Probe) -> Result<Library>) -> Self {
        let driver = loading("looking for GPUs", limits, Driver::get);
        let places = loading("looking for NVIDIA's libraries", limits, || places::all(limits));
        let mut search = Search { driver: driver.clone().ok(), probe, probed: HashMap::new() };
        let mut failed: Vec<Set> = Vec::new();
        for rest in (0..places.len()).map(|nth| &places[nth..]) {
            let Some(set) = search.best_set(rest) else { continue };
            if set[..2].iter().all(|it| it.usable().is_some()) {
                let passed_over = failed.iter().filter_map(why_unusable).collect();
                return Self { driver, findings: set, passed_over };
            }
            failed.push(set);
        }
        let anywhere = || LibraryKind::ALL.map(|kind| search.first(&places, kind, NEWEST_CUDA));
        let findings = failed.into_iter().next().unwrap_or_else(anywhere);
        Self { driver, findings, passed_over: Vec::new() }
    }

    pub fn finding(&self, kind: LibraryKind) -> &Finding {
        &self.findings[kind as usize]
    }

    /// The libraries for training on GPUs, or else what completes "since …".
    pub fn libraries(&self, has_peers: bool) -> std::result::Result<Libraries, String> {
        let wanted =
            LibraryKind::ALL.into_iter().filter(|&it| has_peers || it != LibraryKind::Nccl);
        let (mut found, mut lacking) = (Vec::new(), Vec::new());
        lacking.extend(self.driver.as_ref().err().map(no_driver));
        for kind in wanted {
            match self.finding(kind) {
                Finding::Usable(library) => found.push(library.clone()),
                _ if kind == LibraryKind::Cudnn => {}
                other => lacking.push(format!("{kind}: {other}")),
            }
        }
        if lacking.is_empty() { Ok(Libraries(found)) } else { Err(lacking.join("; ")) }
    }
}

/// It completes "since …".
pub fn no_driver(error: &Error) -> String {
    format!("the NVIDIA driver cannot be used: {error}")
}

/// Why a set's NVRTC and cuBLAS do not serve.
fn why_unusable([nvrtc, cublas, ..]: &Set) -> Option<String> {
    match (nvrtc, cublas) {
        (broken @ Finding::Unusable { .. }, _) | (_, broken @ Finding::Unusable { .. }) => {
            Some(broken.to_string())
        }
        (Finding::Usable(lone), Finding::Absent(other))
        | (Finding::Absent(other), Finding::Usable(lone)) => {
            Some(format!("{} has no {other} beside it", lone.path.display()))
        }
        _ => None,
    }
}

struct Search<P> {
    driver: Option<&'static Driver>,
    probe: P,
    probed: HashMap<PathBuf, Result<Library>>,
}

impl<P: FnMut(&Probe) -> Result<Library>> Search<P> {
    /// The set whose NVRTC and cuBLAS are the first place's, unless it has neither. An environment
    /// may hold wheels for two releases of CUDA, and cuDNN for only one of them.
    fn best_set(&mut self, places: &[Place]) -> Option<Set> {
        let sets = (OLDEST_CUDA..=NEWEST_CUDA).filter_map(|cuda| {
            let [nvrtc, cublas] = [LibraryKind::Nvrtc, LibraryKind::Cublas]
                .map(|kind| self.first(&places[..1], kind, cuda));
            (!nvrtc.is_absent() || !cublas.is_absent()).then(|| {
                let [cudnn, nccl] = [LibraryKind::Cudnn, LibraryKind::Nccl]
                    .map(|kind| self.first(places, kind, cuda));
                [nvrtc, cublas, cudnn, nccl]
            })
        });
        // Of equals this takes the last, which is the newest.
        sets.max_by_key(|set| {
            let [nvrtc, cublas, cudnn, _] = set.each_ref().map(|it| it.usable().is_some());
            (nvrtc && cublas, cudnn)
        })
    }

    /// From the first place that has the file at all.
    fn first(&mut self, places: &[Place], kind: LibraryKind, cuda: u32) -> Finding {
        let files = places.iter().map(|it| it.files(&kind.file(cuda))).find(|it| !it.is_empty());
        let mut first_failure = None;
        for path in files.unwrap_or_default() {
            match self.examine(kind, &path, cuda) {
                usable @ Finding::Usable(_) => return usable,
                failure => _ = first_failure.get_or_insert(failure),
            }
        }
        first_failure.unwrap_or(Finding::Absent(kind))
    }

    fn examine(&mut self, kind: LibraryKind, path: &Path, cuda: u32) -> Finding {
        let architecture = self.driver.map(|driver| driver.gpus[0].architecture);
        let probe = || (self.probe)(&Probe { kind, path: path.into(), architecture });
        let probed = self.probed.entry(path.into()).or_insert_with(probe).clone();
        let version = probed.as_ref().ok().map(|library| library.version.clone());
        match probed.and_then(|library| check_fit(&library, cuda, self.driver).map(|()| library)) {
            Ok(library) => Finding::Usable(library),
            Err(error) => Finding::Unusable { path: path.into(), version, why: error.message },
        }
    }
}

/// `cuda` is the major release of the set that it would join.
fn check_fit(library: &Library, cuda: u32, driver: Option<&Driver>) -> Result<()> {
    if let Some(own) = library.cuda {
        let newest = driver.map_or(own, |driver| driver.cuda[0]);
        ensure!(own <= newest, "it is for CUDA {own}, and the driver only for {newest}");
        ensure!(own == cuda, "it is for CUDA {own}, and cuBLAS for {cuda}");
    }
    let version = &library.version;
    let is_before_turing = driver.is_some_and(|driver| driver.gpus[0].architecture < TURING);
    match (library.kind, &version.0[..]) {
        (LibraryKind::Cudnn, _) if is_before_turing && version.is_at_least(&[9, 11]) => {
            bail!("from version 9.11 it needs compute capability 7.5")
        }
        // Older releases are too unreliable at aborting a communicator that does not block.
        (LibraryKind::Nccl, _) if !version.is_at_least(&[2, 19]) => {
            bail!("it is too old: 2.19 or later is needed")
        }
        // pytorch/pytorch#149153 and #154055.
        (LibraryKind::Nccl, [2, 25, _]) => {
            bail!("NCCL 2.25 is known to hang in ncclCommAbort; install 2.27 or later")
        }
        (LibraryKind::Nccl, [2, 26, _]) => {
            bail!(
                "NCCL 2.26 is known to hang at random in non-blocking mode; install 2.27 or later"
            )
        }
        _ => Ok(()),
    }
}
