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
use trainer_graph::{Plan, Task};

use crate::api::call;
use crate::api::driver::*;
use crate::api::nvrtc::*;
use crate::chain_source;

const COMMON: &str = include_str!("../kernels/common.cu");

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    Movement,
    Reduce,
    Lookup,
    Windows,
    Attention,
    Optimizer,
}

impl Family {
    const ALL: [Self; 6] = [
        Self::Movement,
        Self::Reduce,
        Self::Lookup,
        Self::Windows,
        Self::Attention,
        Self::Optimizer,
    ];

    pub fn kernel(self, name: &str) -> KernelName {
        KernelName::Static(self, name.to_owned())
    }

    fn source(self) -> &'static str {
        match self {
            Self::Movement => include_str!("../kernels/movement.cu"),
            Self::Reduce => include_str!("../kernels/reduce.cu"),
            Self::Lookup => include_str!("../kernels/lookup.cu"),
            Self::Windows => include_str!("../kernels/windows.cu"),
            Self::Attention => include_str!("../kernels/attention.cu"),
            Self::Optimizer => include_str!("../kernels/optimizer.cu"),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum KernelName {
    Static(Family, String),
    /// A chain, by its source. That holds no shape, so a model has few of them.
    Generated(String),
}

impl KernelName {
    pub fn kind(&self) -> &str {
        match self {
            Self::Static(_, name) => name,
            Self::Generated(_) => "elementwise",
        }
    }
}

fn whole(source: &str) -> String {
    format!("{COMMON}\n{source}")
}

fn whole_chain(kernel: &str) -> String {
    whole(&format!("{}\n{kernel}", include_str!("../kernels/elementwise.cu")))
}

/// The source of every kernel that is not generated.
pub fn static_sources() -> Vec<String> {
    Family::ALL.map(|family| whole(family.source())).into()
}

/// The source of every kernel that is generated for a plan.
pub fn sources_of(plan: &Plan) -> Vec<String> {
    let chains = plan.fused().iter().flatten().filter_map(|task| match task {
        Task::Chain(chain) => Some(whole_chain(&chain_source::source(chain))),
        Task::Single(_) => None,
    });
    chains.collect()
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
        let (source, name) = match kernel {
            KernelName::Static(family, name) => (whole(family.source()), name.as_str()),
            KernelName::Generated(source) => (whole_chain(source), chain_source::NAME),
        };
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
