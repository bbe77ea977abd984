//! Loads a library by its path, with all its parts from the same folder.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use trainer_base::Limits;
use trainer_base::watch::loading;
use trainer_core::{Result, bail, ensure};

use super::Driver;
use super::places::entries;
use crate::api::cublas::{cublasGetProperty, cublasLtGetProperty, libraryPropertyType};
use crate::api::cudnn::*;
use crate::api::nccl::ncclGetVersion;
use crate::api::{
    call, {self},
};
use crate::modules::{compile_to_cubin, nvrtc_version};

const EMPTY_KERNEL: &str = "extern \"C\" __global__ void nothing() {}";

/// What a convolution needs of cuDNN, each after those that it depends on. cuDNN loads them itself
/// on first use, and aborts the process if it cannot.
const CUDNN_PARTS: [&str; 6] =
    ["graph", "ops", "cnn", "heuristic", "engines_precompiled", CUDNN_PART_ON_DRIVER];
/// It links to the driver, and cannot be loaded without one.
const CUDNN_PART_ON_DRIVER: &str = "engines_runtime_compiled";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LibraryKind {
    Nvrtc,
    Cublas,
    /// Without it, convolutions are lowered to cuBLAS.
    Cudnn,
    /// Needed by more than one rank.
    Nccl,
}

impl LibraryKind {
    pub const ALL: [Self; 4] = [Self::Nvrtc, Self::Cublas, Self::Cudnn, Self::Nccl];

    /// Its name beside a major release of CUDA.
    pub(super) fn file(self, cuda: u32) -> String {
        match self {
            Self::Nvrtc => format!("libnvrtc.so.{cuda}"),
            Self::Cublas => format!("libcublas.so.{cuda}"),
            Self::Cudnn => "libcudnn.so.9".into(),
            Self::Nccl => "libnccl.so.2".into(),
        }
    }

    /// The files that it would load by name, and so perhaps from another install. Those that are
    /// loaded already are the ones that it gets.
    fn parts(self, path: &Path) -> Vec<PathBuf> {
        let folder = path.parent().unwrap_or(path);
        let release = path.extension().unwrap_or_default().to_string_lossy();
        match self {
            Self::Nvrtc => entries(folder, &format!("libnvrtc-builtins.so.{release}.")),
            Self::Cublas => vec![folder.join(format!("libcublasLt.so.{release}"))],
            Self::Cudnn => {
                let part = |name| folder.join(format!("libcudnn_{name}.so.{release}"));
                let (needed, all) = (CUDNN_PARTS.map(part), entries(folder, "libcudnn_"));
                let is_other =
                    |it: &PathBuf| it.extension() == path.extension() && !needed.contains(it);
                needed.iter().cloned().chain(all.into_iter().filter(is_other)).collect()
            }
            Self::Nccl => Vec::new(),
        }
    }
}

impl fmt::Display for LibraryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["NVRTC", "cuBLAS", "cuDNN", "NCCL"][*self as usize])
    }
}

/// From the major number down.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version(pub Vec<u32>);

impl Version {
    /// As cuDNN and NCCL give it: 90102 for 9.1.2.
    fn of_code(code: u32) -> Self {
        Self(vec![code / 10_000, code / 100 % 100, code % 100])
    }

    pub fn is_at_least(&self, other: &[u32]) -> bool {
        self.0[..] >= *other
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&Vec::from_iter(self.0.iter().map(u32::to_string)).join("."))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Library {
    pub kind: LibraryKind,
    pub path: PathBuf,
    pub version: Version,
    /// The major release of CUDA whose other libraries it needs, if any.
    pub cuda: Option<u32>,
}

impl Library {
    fn load(kind: LibraryKind, path: &Path, has_driver: bool) -> Result<Self> {
        for part in kind.parts(path) {
            let name = part.file_name().unwrap_or_default().to_string_lossy();
            ensure!(part.exists(), "{name} is missing from its folder");
            if has_driver || !name.contains(CUDNN_PART_ON_DRIVER) {
                api::open(&part)?;
            }
        }
        let library = api::open(path)?;
        let (version, cuda) = match kind {
            LibraryKind::Nvrtc => {
                api::nvrtc::bind(library)?;
                let version @ [major, _] = nvrtc_version()?;
                (Version(version.into()), Some(major))
            }
            LibraryKind::Cublas => {
                api::cublas::bind(library)?;
                cublas_version().map(|version| (Version(version.into()), Some(version[0])))?
            }
            LibraryKind::Cudnn => {
                api::cudnn::bind(library)?;
                // SAFETY: they take and write nothing.
                unsafe {
                    call!(cudnnGraphVersionCheck())?;
                    call!(cudnnOpsVersionCheck())?;
                    call!(cudnnCnnVersionCheck())?;
                    let cuda = cudnnGetCudartVersion() as u32 / 1000;
                    (Version::of_code(cudnnGetVersion() as u32), Some(cuda))
                }
            }
            LibraryKind::Nccl => {
                api::nccl::bind(library)?;
                let mut code = 0;
                // SAFETY: it writes one integer.
                unsafe { call!(ncclGetVersion(&mut code)) }?;
                (Version::of_code(code as u32), None)
            }
        };
        Ok(Self { kind, path: path.into(), version, cuda })
    }

    /// Its own file and those of its parts.
    pub fn files(&self) -> Vec<PathBuf> {
        [self.kind.parts(&self.path), vec![self.path.clone()]].concat()
    }
}

fn cublas_version() -> Result<[u32; 3]> {
    use libraryPropertyType::*;
    let (mut own, mut light) = ([0; 3], [0; 3]);
    for (nth, property) in [MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL].into_iter().enumerate() {
        // SAFETY: each call writes one integer.
        unsafe {
            call!(cublasGetProperty(property, &mut own[nth]))?;
            call!(cublasLtGetProperty(property, &mut light[nth]))?;
        }
    }
    let [own, light] = [own, light].map(|version| version.map(|number| number as u32));
    ensure!(
        own == light,
        "it is version {}, and its cuBLASLt {}",
        Version(own.into()),
        Version(light.into())
    );
    Ok(own)
}

/// A trial of one library. A damaged one may crash the process, so it is best given one of its own.
#[derive(Serialize, Deserialize)]
pub struct Probe {
    pub kind: LibraryKind,
    pub path: PathBuf,
    /// That of the first GPU, if there is a driver.
    pub architecture: Option<u32>,
}

impl Probe {
    /// It leaves the library loaded.
    pub fn run(&self) -> Result<Library> {
        const ANY_ARCHITECTURE: u32 = 80;
        let library = Library::load(self.kind, &self.path, self.architecture.is_some())?;
        if self.kind == LibraryKind::Nvrtc {
            // This finds a GPU that it does not know, and built-ins that are missing.
            compile_to_cubin(EMPTY_KERNEL, self.architecture.unwrap_or(ANY_ARCHITECTURE))?;
        }
        Ok(library)
    }
}

/// The set that a run uses, in the order of [`LibraryKind::ALL`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Libraries(pub Vec<Library>);

impl Libraries {
    pub fn get(&self, kind: LibraryKind) -> Option<&Library> {
        self.0.iter().find(|library| library.kind == kind)
    }

    /// Whether NCCL lets ranks share a GPU, or else why not.
    pub fn allow_sharing(&self) -> Result<()> {
        const VARIABLE: &str = "NCCL_MULTI_RANK_GPU_ENABLE";
        let is_asked = std::env::var_os(VARIABLE).is_some_and(|value| value == "1");
        ensure!(is_asked, "{VARIABLE}=1 lets them share");
        // An older release ignores the variable, and fails once the ranks connect.
        let old = self.get(LibraryKind::Nccl).filter(|nccl| !nccl.version.is_at_least(&[2, 30]));
        old.map_or(Ok(()), |nccl| bail!("{VARIABLE} needs NCCL 2.30, and this is {}", nccl.version))
    }

    /// Those that decide what a kernel computes.
    pub fn for_compute(&self) -> impl Iterator<Item = &Library> {
        self.0.iter().filter(|library| library.kind != LibraryKind::Nccl)
    }

    /// This must come before a device is opened.
    pub fn load(&self, limits: &Limits) -> Result<()> {
        loading("loading the NVIDIA driver", limits, Driver::get)?;
        for Library { kind, path, version, .. } in &self.0 {
            let place = format!("{kind} at {}", path.display());
            let found =
                loading(format!("loading {place}"), limits, || Library::load(*kind, path, true));
            let found = found.map_err(|error| error.at(&place))?.version;
            ensure!(
                found == *version,
                "{place} was {version} when the run began, and is now {found}"
            );
        }
        Ok(())
    }
}
