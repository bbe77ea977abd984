//! From a plugin's bytes to code that is ready to instantiate.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use trainer_base::Limits;
use trainer_base::cache::CompileCache;
use wasmtime::component::{Component, HasSelf, InstancePre, Linker};
use wasmtime::{Config, Engine, Module, WasmBacktraceDetails};
use wit_component::ComponentEncoder;

use crate::bindings::AllKinds;
use crate::deadline::Ticker;
use crate::imports::Context;

const PACKAGE: &str = "trainer:plugin/";
const CONTRACT: &str = "0.1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Dataset,
    Transform,
    Sampler,
    Model,
    Loss,
    Metric,
    Scheduler,
}

impl Kind {
    const ALL: [Self; 7] = {
        use Kind::*;
        [Dataset, Transform, Sampler, Model, Loss, Metric, Scheduler]
    };

    /// As reports name a plugin: `dataset plugin "csv"`.
    pub(crate) fn title(self, plugin: &str) -> String {
        format!("{self} plugin {plugin:?}")
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Stores a file for a plugin: its name, the file's name, and the contents.
pub type Keeper = Arc<dyn Fn(&str, &str, Vec<u8>) -> Result<(), String> + Send + Sync>;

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
    pub kinds: Vec<Kind>,
    pub(crate) code: InstancePre<Context>,
    pub(crate) limits: Limits,
    pub(crate) keeper: Keeper,
    pub(crate) ticker: Ticker,
}

impl Sandbox {
    pub fn new(limits: Limits, keeper: Keeper) -> Result<Self, String> {
        let mut config = Config::new();
        config
            .epoch_interruption(true)
            .relaxed_simd_deterministic(true)
            .wasm_backtrace_details(WasmBacktraceDetails::Enable);
        let engine = Engine::new(&config).map_err(causes)?;
        let mut linker = Linker::new(&engine);
        AllKinds::add_to_linker::<_, HasSelf<_>>(&mut linker, |context| context).map_err(causes)?;
        let ticker = Ticker::start(&engine).map_err(causes)?;
        Ok(Self { engine, linker, limits, keeper, ticker })
    }

    /// Native code for a component, or for a core module straight from `cargo build`.
    pub fn compile(&self, wasm: &[u8]) -> Result<Vec<u8>, String> {
        let cache = CompileCache::open(self.engine.precompile_compatibility_hash(), self.limits.io);
        let digest = Sha256::digest(wasm);
        if let Some(code) = cache.as_ref().and_then(|cache| cache.get(&digest)) {
            return Ok(code);
        }
        let code = self
            .engine
            .precompile_component(&as_component(&self.engine, wasm)?)
            .map_err(invalid)?;
        if let Some(cache) = cache {
            cache.put(&digest, &code);
        }
        Ok(code)
    }

    /// # Safety
    /// `code` is run as it is, so it must have come from [`compile`](Self::compile).
    pub unsafe fn load(&self, name: &str, code: &[u8]) -> Result<Plugin, String> {
        // SAFETY: the caller vouches for the bytes.
        let component = unsafe { Component::deserialize(&self.engine, code) }.map_err(causes)?;
        let kinds = self.kinds(&component)?;
        let code = self.linker.instantiate_pre(&component).map_err(|error| {
            format!("it imports what the sandbox does not offer: {}", causes(error))
        })?;
        let (limits, keeper, ticker) = (self.limits, self.keeper.clone(), self.ticker.clone());
        Ok(Plugin { name: name.to_owned(), kinds, code, limits, keeper, ticker })
    }

    fn kinds(&self, component: &Component) -> Result<Vec<Kind>, String> {
        let mut kinds = Vec::new();
        for (export, _) in component.component_type().exports(&self.engine) {
            let Some((interface, version)) =
                export.strip_prefix(PACKAGE).and_then(|rest| rest.split_once('@'))
            else {
                continue;
            };
            if version.rsplit_once('.').is_none_or(|(release, _)| release != CONTRACT) {
                return Err(format!(
                    "it is built for contract {version}; this trainer has {CONTRACT}"
                ));
            }
            kinds.extend(Kind::ALL.into_iter().find(|kind| kind.to_string() == interface));
        }
        if kinds.is_empty() {
            return Err("it is WebAssembly, but exports no plugin interface of trainer's".into());
        }
        Ok(kinds)
    }
}

fn as_component<'a>(engine: &Engine, wasm: &'a [u8]) -> Result<Cow<'a, [u8]>, String> {
    match wasm {
        [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => {
            // The encoder trusts the lengths of sections, and panics on a file that is cut short.
            Module::validate(engine, wasm).map_err(invalid)?;
            let mut encoder = ComponentEncoder::default().module(wasm).map_err(invalid)?;
            encoder.encode().map(Cow::Owned).map_err(invalid)
        }
        [0, b'a', b's', b'm', ..] => Ok(Cow::Borrowed(wasm)),
        _ => Err("it is not WebAssembly; build it with `--target wasm32-unknown-unknown`".into()),
    }
}

fn invalid(error: impl fmt::Display) -> String {
    format!("it is not a valid WebAssembly plugin: {}", causes(error))
}

/// An error with its chain of causes.
pub(crate) fn causes(error: impl fmt::Display) -> String {
    format!("{error:#}")
}
