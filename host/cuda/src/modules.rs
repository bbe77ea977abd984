//! From CUDA source to functions on the device, through NVRTC and a cache of cubins.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::CString;
use std::ptr::{null, null_mut};

use sha2::{Digest, Sha256};
use trainer_base::Limits;
use trainer_base::cache::CompileCache;
use trainer_base::watch::loading;
use trainer_core::{Error, Result};

use crate::api::call;
use crate::api::driver::*;
use crate::api::nvrtc::*;
use crate::chain_source;
use crate::slice::LANES;

const COMMON: &str = include_str!("../kernels/common.cu");

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    Movement,
    Lines,
    Lookup,
    Attention,
    Optimizer,
    Selection,
    LayerNorm,
    CrossEntropy,
    Windows,
    RoiAlign,
}

/// A family is compiled for each of these that a run uses.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub is_bf16: bool,
    pub has_lanes: bool,
}

impl Family {
    const PLAIN: [Self; 6] = [
        Self::Movement,
        Self::Lines,
        Self::Lookup,
        Self::Attention,
        Self::Optimizer,
        Self::Selection,
    ];
    const WITH_VARIANTS: [Self; 4] =
        [Self::LayerNorm, Self::CrossEntropy, Self::Windows, Self::RoiAlign];

    pub fn kernel(self, name: &str) -> KernelName {
        self.variant(name, Variant::default())
    }

    pub fn variant(self, name: &str, variant: Variant) -> KernelName {
        KernelName::Static(self, variant, name.to_owned())
    }

    fn source(self, variant: Variant) -> String {
        let own = match self {
            Self::Movement => include_str!("../kernels/movement.cu"),
            Self::Lines => include_str!("../kernels/lines.cu"),
            Self::Lookup => include_str!("../kernels/lookup.cu"),
            Self::Attention => include_str!("../kernels/attention.cu"),
            Self::Optimizer => include_str!("../kernels/optimizer.cu"),
            Self::Selection => include_str!("../kernels/selection.cu"),
            Self::LayerNorm => include_str!("../kernels/layer_norm.cu"),
            Self::CrossEntropy => include_str!("../kernels/cross_entropy.cu"),
            Self::Windows => include_str!("../kernels/windows.cu"),
            Self::RoiAlign => include_str!("../kernels/roi_align.cu"),
        };
        whole(variant, &[own])
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum KernelName {
    Static(Family, Variant, String),
    /// A chain, by its source. That holds no size, so a model has few of them.
    Generated {
        source: String,
        has_lanes: bool,
        folds: bool,
    },
}

impl KernelName {
    pub fn kind(&self) -> String {
        match self {
            Self::Static(_, Variant { is_bf16: true, .. }, name) => format!("{name}, bf16"),
            Self::Static(_, _, name) => name.clone(),
            Self::Generated { folds, .. } => {
                if *folds { "reduction" } else { "elementwise" }.into()
            }
        }
    }

    /// The source of its module, and its name in that.
    pub fn source(&self) -> (String, &str) {
        const FOR_CHAINS: [&str; 2] =
            [include_str!("../kernels/elementwise.cu"), include_str!("../kernels/chain.cu")];
        match self {
            Self::Static(family, variant, name) => (family.source(*variant), name),
            &Self::Generated { ref source, has_lanes, .. } => {
                let variant = Variant { has_lanes, is_bf16: false };
                (whole(variant, &[FOR_CHAINS[0], FOR_CHAINS[1], source]), chain_source::NAME)
            }
        }
    }
}

fn whole(Variant { is_bf16, has_lanes }: Variant, parts: &[&str]) -> String {
    let (element, lanes) =
        (if is_bf16 { "bf16" } else { "float" }, if has_lanes { LANES } else { 1 });
    format!("#define ELEMENT {element}\n#define LANES {lanes}u\n{COMMON}\n{}", parts.join("\n"))
}

/// The source of every kernel that is not generated.
pub fn static_sources() -> Vec<String> {
    let variants =
        [0, 1, 2, 3].map(|bits| Variant { is_bf16: bits & 1 > 0, has_lanes: bits & 2 > 0 });
    let varied =
        Family::WITH_VARIANTS.into_iter().flat_map(|family| variants.map(|it| family.source(it)));
    varied.chain(Family::PLAIN.map(|family| family.source(Variant::default()))).collect()
}

/// Contraction is off, so that a result does not depend on where a chain happens to be cut.
fn options(architecture: u32) -> [String; 3] {
    [format!("--gpu-architecture=sm_{architecture}"), "--std=c++17".into(), "--fmad=false".into()]
}

pub(crate) fn nvrtc_version() -> Result<[u32; 2]> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes two integers.
    unsafe { call!(nvrtcVersion(&mut major, &mut minor)) }?;
    Ok([major as u32, minor as u32])
}

/// A cubin rather than PTX, which a driver older than the compiler would refuse.
pub fn compile_to_cubin(source: &str, architecture: u32) -> Result<Vec<u8>> {
    let options =
        options(architecture).map(CString::new).into_iter().collect::<Result<Vec<_>, _>>()?;
    let mut options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    // We have a cache of our own. NVRTC's calls the driver, and would hide an install that has broken.
    options.extend((nvrtc_version()? >= [12, 9]).then_some(c"--no-cache".as_ptr()));
    let (source, mut program, mut size) = (CString::new(source)?, null_mut(), 0);
    // SAFETY: the strings outlive the calls, and each buffer has the size that NVRTC has just given.
    unsafe {
        call!(nvrtcCreateProgram(
            &mut program,
            source.as_ptr(),
            c"kernel.cu".as_ptr(),
            0,
            null(),
            null()
        ))?;
        let mut compile = || {
            if let Err(error) =
                call!(nvrtcCompileProgram(program, options.len() as i32, options.as_ptr()))
            {
                call!(nvrtcGetProgramLogSize(program, &mut size))?;
                let mut log = vec![0u8; size];
                call!(nvrtcGetProgramLog(program, log.as_mut_ptr().cast()))?;
                let log = String::from_utf8_lossy(&log);
                return Err(Error::new(format!(
                    "{error}, for sm_{architecture}: {}",
                    log.trim_end_matches('\0')
                )));
            }
            call!(nvrtcGetCUBINSize(program, &mut size))?;
            let mut cubin = vec![0u8; size];
            call!(nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast())).map(|()| cubin)
        };
        let cubin = compile();
        nvrtcDestroyProgram(&mut program);
        cubin
    }
}

struct Module(CUmodule);

impl Module {
    fn function(&self, name: &str) -> Result<Function> {
        let (name, mut function) = (CString::new(name)?, null_mut());
        // SAFETY: the module is live, and it writes one handle.
        unsafe { call!(cuModuleGetFunction(&mut function, self.0, name.as_ptr())) }?;
        Ok(Function(function))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is dropped with the device whose work used it.
        unsafe { cuModuleUnload(self.0) };
    }
}

/// It lasts as long as the [`Modules`] that it is from.
#[derive(Clone, Copy)]
pub(crate) struct Function(pub CUfunction);

pub(crate) struct Modules {
    architecture: u32,
    limits: Limits,
    cache: Option<CompileCache>,
    /// By their source.
    modules: RefCell<HashMap<String, Module>>,
    functions: RefCell<HashMap<KernelName, Function>>,
}

impl Modules {
    pub fn new(architecture: u32, limits: Limits) -> Result<Self> {
        let cache = CompileCache::open((nvrtc_version()?, options(architecture)), limits.io);
        let (modules, functions) = Default::default();
        Ok(Self { architecture, limits, cache, modules, functions })
    }

    /// It is compiled and loaded on first use.
    pub fn function(&self, kernel: &KernelName) -> Result<Function> {
        if let Some(&function) = self.functions.borrow().get(kernel) {
            return Ok(function);
        }
        let (source, name) = kernel.source();
        let mut modules = self.modules.borrow_mut();
        if !modules.contains_key(&source) {
            let module = loading("compiling a kernel", &self.limits, || self.load(&source))?;
            modules.insert(source.clone(), module);
        }
        let function = modules[&source].function(name)?;
        self.functions.borrow_mut().insert(kernel.clone(), function);
        Ok(function)
    }

    fn load(&self, source: &str) -> Result<Module> {
        let digest = Sha256::digest(source);
        let cubin = match self.cache.as_ref().and_then(|cache| cache.get(&digest)) {
            Some(cubin) => cubin,
            None => {
                let cubin = compile_to_cubin(source, self.architecture)?;
                self.cache.iter().for_each(|cache| cache.put(&digest, &cubin));
                cubin
            }
        };
        let mut module = null_mut();
        // SAFETY: the bytes are NVRTC's, or have its output's checksum in a private cache.
        unsafe { call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast())) }?;
        Ok(Module(module))
    }
}
