//! From CUDA source to functions on the device, through NVRTC and a cache of cubins.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr::{null, null_mut};

use sha2::{Digest, Sha256};
use trainer_base::cache::CompileCache;
use trainer_base::limits::Time;
use trainer_base::watch::note_progress;
use trainer_core::{Error, Result};
use trainer_graph::{Plan, Task};

use crate::api::call;
use crate::api::driver::*;
use crate::api::nvrtc::*;
use crate::compile::chain;
use crate::survey::nvrtc_version;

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
        Task::Chain(chain) => Some(whole_chain(&chain::source(chain))),
        Task::Single(_) => None,
    });
    chains.collect()
}

/// Contraction is off, so that a result does not depend on where a chain happens to be cut.
fn options(architecture: u32) -> [String; 3] {
    [format!("--gpu-architecture=sm_{architecture}"), "--std=c++17".into(), "--fmad=false".into()]
}

/// A cubin rather than PTX, which a driver older than the compiler would refuse.
pub fn compile_to_cubin(source: &str, architecture: u32) -> Result<Vec<u8>> {
    crate::api::nvrtc::probe()?;
    let options =
        options(architecture).map(CString::new).into_iter().collect::<Result<Vec<_>, _>>()?;
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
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
    cache: Option<CompileCache>,
    families: HashMap<Family, Module>,
    /// A chain's source holds no shape, so a model has few of them.
    chains: HashMap<String, Module>,
}

impl Modules {
    pub fn new(architecture: u32, io: Time) -> Result<Self> {
        let cache = CompileCache::open((nvrtc_version()?, options(architecture)), io);
        Ok(Self { architecture, cache, families: HashMap::new(), chains: HashMap::new() })
    }

    pub fn function(&mut self, family: Family, name: &str) -> Result<Function> {
        if !self.families.contains_key(&family) {
            let module = self.load(&whole(family.source()))?;
            self.families.insert(family, module);
        }
        self.families[&family].function(name)
    }

    pub fn chain(&mut self, kernel: &str) -> Result<Function> {
        if !self.chains.contains_key(kernel) {
            let module = self.load(&whole_chain(kernel))?;
            self.chains.insert(kernel.to_owned(), module);
        }
        self.chains[kernel].function(chain::NAME)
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
        note_progress();
        let mut module = null_mut();
        // SAFETY: the bytes are NVRTC's, or have its output's checksum in a private cache.
        unsafe { call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast())) }?;
        Ok(Module(module))
    }
}
