//! Whether a file is a plugin that this host can run, and what it says of itself.

use std::borrow::Cow;

use wasi_preview1_component_adapter_provider::{
    WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME as PREVIEW_1,
    WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER as PREVIEW_1_ADAPTER,
};
use wasmparser::{Parser, Payload};
use wasmtime::component::Component;
use wasmtime::{Engine, Module};
use wit_component::ComponentEncoder;

use crate::Kind;
use crate::imports::wasi;

const PACKAGE: &str = "trainer:plugin/";
/// The version of `wit/`.
pub const CONTRACT: &str = "0.1.0";

/// Why a file cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("it is not WebAssembly; `trainer plugin build` makes that")]
    NotWasm,
    #[error("it is not a valid WebAssembly plugin: {0}")]
    Invalid(String),
    #[error("it is WebAssembly, but exports no plugin interface of trainer's")]
    NoKind,
    #[error(
        "it is built for contract {0}, and this trainer has {CONTRACT}; install a newer trainer, \
         or rebuild the plugin with this one"
    )]
    Contract(String),
    #[error("it imports what the sandbox does not offer: {0}")]
    Import(String),
}

impl LoadError {
    pub(crate) fn invalid(error: impl std::fmt::Display) -> Self {
        Self::Invalid(causes(error))
    }
}

/// What a plugin exports and imports.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub kinds: Vec<Kind>,
    /// The version of the contract that it was built against.
    pub contract: String,
    /// Interfaces, such as `wasi:io/streams@0.2.6`.
    pub imports: Vec<String>,
}

impl Manifest {
    pub(crate) fn of_compiled(component: &Component) -> Result<Self, LoadError> {
        let (signature, engine) = (component.component_type(), component.engine());
        let exports: Vec<_> = signature.exports(engine).map(|(name, _)| name).collect();
        Self::new(&exports, signature.imports(engine).map(|(name, _)| name.into()).collect())
    }

    pub(crate) fn of_bytes(component: &[u8]) -> Result<Self, LoadError> {
        let (mut exports, mut imports, mut depth) = (Vec::new(), Vec::new(), 0);
        for payload in Parser::new(0).parse_all(component) {
            match payload.map_err(LoadError::invalid)? {
                Payload::Version { .. } => depth += 1,
                Payload::End(_) => depth -= 1,
                Payload::ComponentExportSection(section) if depth == 1 => {
                    exports
                        .extend(section.into_iter().map_while(Result::ok).map(|it| it.name.name));
                }
                Payload::ComponentImportSection(section) if depth == 1 => {
                    let names = section.into_iter().map_while(Result::ok).map(|it| it.name.name);
                    imports.extend(names.map(String::from));
                }
                _ => {}
            }
        }
        Self::new(&exports, imports)
    }

    fn new(exports: &[&str], imports: Vec<String>) -> Result<Self, LoadError> {
        let exports: Vec<_> = exports.iter().filter_map(|name| ours(name)).collect();
        let mut used = exports.iter().copied().chain(imports.iter().filter_map(|it| ours(it)));
        if let Some((_, version)) = used.find(|(_, version)| *version != CONTRACT) {
            return Err(LoadError::Contract(version.into()));
        }
        let is_exported = |kind: &Kind| exports.iter().any(|(name, _)| *name == kind.to_string());
        let kinds: Vec<_> = Kind::ALL.into_iter().filter(is_exported).collect();
        if kinds.is_empty() {
            return Err(LoadError::NoKind);
        }
        let is_offered = |name: &str| ours(name).is_some() || wasi::interface_of(name).is_some();
        refuse_any(imports.iter().filter(|it| !is_offered(it)).map(|it| format!("`{it}`")))?;
        Ok(Self { kinds, contract: CONTRACT.into(), imports })
    }
}

/// The interface and the version, if the name is one of the contract's.
fn ours(name: &str) -> Option<(&str, &str)> {
    name.strip_prefix(PACKAGE)?.split_once('@')
}

/// A component as it is, or one made from a core module as a compiler left it.
pub(crate) fn as_component<'a>(
    engine: &Engine,
    wasm: &'a [u8],
) -> Result<Cow<'a, [u8]>, LoadError> {
    if Parser::is_component(wasm) {
        return Ok(Cow::Borrowed(wasm));
    }
    if !wasm.starts_with(b"\0asm") {
        return Err(LoadError::NotWasm);
    }
    // The encoder trusts the lengths of sections, and panics on a file that is cut short.
    Module::validate(engine, wasm).map_err(LoadError::invalid)?;
    refuse_any(loose_imports(wasm))?;
    let encoder = ComponentEncoder::default().module(wasm);
    let encoder = encoder.and_then(|it| it.adapter(PREVIEW_1, PREVIEW_1_ADAPTER));
    encoder.and_then(|mut it| it.encode()).map(Cow::Owned).map_err(LoadError::invalid)
}

/// Imports of no interface: functions that were not linked in, or calls to JavaScript.
fn loose_imports(module: &[u8]) -> impl Iterator<Item = String> {
    let section = Parser::new(0).parse_all(module).find_map(|payload| match payload {
        Ok(Payload::ImportSection(section)) => Some(section),
        _ => None,
    });
    let imports = section.into_iter().flat_map(|it| it.into_imports().map_while(Result::ok));
    let loose = imports.filter(|it| !it.module.contains([':', '$']) && it.module != PREVIEW_1);
    loose.map(|it| format!("`{}` from `{}`", it.name, it.module))
}

fn refuse_any(imports: impl Iterator<Item = String>) -> Result<(), LoadError> {
    let all = Vec::from_iter(imports);
    if all.is_empty() { Ok(()) } else { Err(LoadError::Import(all.join(", "))) }
}

/// An error with its chain of causes.
pub(crate) fn causes(error: impl std::fmt::Display) -> String {
    format!("{error:#}")
}
