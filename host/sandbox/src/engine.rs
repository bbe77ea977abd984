//! From a plugin's bytes to code that is ready to instantiate.

use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use sha2::{Digest, Sha256};
use trainer_base::Limits;
use trainer_base::cache::CompileCache;
use trainer_base::limits::PLUGIN_STACK;
use wasmtime::component::types::ComponentItem;
use wasmtime::component::{Component, HasSelf, InstancePre, Linker};
use wasmtime::{Config, Engine, WasmBacktraceDetails};

use crate::Keeper;
use crate::admission::{LoadError, Manifest, as_component, causes};
use crate::bindings::AllExports;
use crate::deadline::Ticker;
use crate::imports::{Context, Environment, wasi};

/// The size from which a file, such as one with Python in it, takes many seconds.
const SLOW_TO_COMPILE: usize = 12 << 20;
/// Where address space is limited: how far a memory grows before it has to move, and its guard.
pub const ROOM_TO_GROW: u64 = 32 << 20;
const SMALL_GUARD: u64 = 64 << 10;

pub struct Sandbox {
    engine: Engine,
    linker: Linker<Context>,
    limits: Limits,
    keeper: Keeper,
    ticker: Ticker,
}

/// A compiled plugin whose imports are all met.
#[derive(Clone)]
pub struct Plugin {
    pub name: String,
    pub manifest: Arc<Manifest>,
    pub(crate) code: InstancePre<Context>,
    pub(crate) environment: Environment,
}

impl Sandbox {
    pub fn new(limits: Limits, keeper: Keeper) -> Result<Self, String> {
        if limits.plugin_stack.0 > PLUGIN_STACK.0 {
            return Err(format!("limits.plugin_stack is more than {PLUGIN_STACK}"));
        }
        let mut config = Config::new();
        config
            .epoch_interruption(true)
            .max_wasm_stack(limits.plugin_stack.bytes())
            // It must be no smaller, though nothing here is async.
            .async_stack_size(limits.plugin_stack.bytes())
            // For the stack pointer, which tells an overflow from another bad address.
            .coredump_on_trap(true)
            .relaxed_simd_deterministic(true)
            .wasm_backtrace_details(WasmBacktraceDetails::Enable);
        // Reserving 4 GiB per instance avoids a bounds check at each access, but `ulimit -v` counts
        // it.
        if getrlimit(Resource::As).current.is_some() {
            config
                .memory_reservation(0)
                .memory_reservation_for_growth(ROOM_TO_GROW)
                .memory_guard_size(SMALL_GUARD);
        }
        let engine = Engine::new(&config).map_err(causes)?;
        let mut linker = Linker::new(&engine);
        AllExports::add_to_linker::<_, HasSelf<_>>(&mut linker, |context| context)
            .map_err(causes)?;
        let ticker = Ticker::start(&engine).map_err(causes)?;
        Ok(Self { engine, linker, limits, keeper, ticker })
    }

    /// What a file says of itself, without the cost of compiling it.
    pub fn survey(&self, wasm: &[u8]) -> Result<Manifest, LoadError> {
        Manifest::of_bytes(&as_component(&self.engine, wasm)?)
    }

    /// Native code for a component, or for a core module as a compiler left it.
    pub fn compile(&self, name: &str, wasm: &[u8]) -> Result<Vec<u8>, LoadError> {
        let cache = CompileCache::open(self.engine.precompile_compatibility_hash(), self.limits.io);
        let digest = Sha256::digest(wasm);
        if let Some(code) = cache.as_ref().and_then(|cache| cache.get(&digest)) {
            return Ok(code);
        }
        let component = as_component(&self.engine, wasm)?;
        Manifest::of_bytes(&component)?;
        if wasm.len() > SLOW_TO_COMPILE {
            tracing::info!("compiling plugin {name:?}, which takes a while the first time");
        }
        let code = self.engine.precompile_component(&component).map_err(LoadError::invalid)?;
        if let Some(cache) = cache {
            cache.put(&digest, &code);
        }
        Ok(code)
    }

    /// Compiles and loads.
    pub fn admit(&self, name: &str, wasm: &[u8]) -> Result<Plugin, LoadError> {
        // SAFETY: the code comes straight from `compile`.
        unsafe { self.load(name, &self.compile(name, wasm)?) }
    }

    /// # Safety
    /// `code` is run as it is, so it must have come from [`compile`](Self::compile).
    pub unsafe fn load(&self, name: &str, code: &[u8]) -> Result<Plugin, LoadError> {
        // SAFETY: the caller vouches for the bytes.
        let component = unsafe { Component::deserialize(&self.engine, code) };
        let component = component.map_err(LoadError::invalid)?;
        let manifest = Manifest::of_compiled(&component)?.into();
        let code = self.link(&component).map_err(|error| LoadError::Import(causes(error)))?;
        let (limits, keeper, ticker) = (self.limits, self.keeper.clone(), self.ticker.clone());
        Ok(Plugin {
            name: name.to_owned(),
            manifest,
            code,
            environment: Environment { limits, keeper, ticker, is_muted: false, profiler: None },
        })
    }

    fn link(&self, component: &Component) -> wasmtime::Result<InstancePre<Context>> {
        let mut linker = self.linker.clone();
        linker.allow_shadowing(true);
        for (import, item) in component.component_type().imports(&self.engine) {
            if let ComponentItem::ComponentInstance(wanted) = item.ty
                && wasi::interface_of(import).is_some()
            {
                wasi::link(&mut linker, &self.engine, import, &wanted)?;
            }
        }
        linker.instantiate_pre(component)
    }
}
