//! A closed WASI 0.2, for guests whose standard library needs one.
//!
//! A general implementation would not do: its reads and sleeps have no deadline, its grants are
//! whole folders, and it reveals the real times of files. A function that is not written here is
//! refused, so a later 0.2 opens nothing.

mod clocks;
mod file_types;
mod filesystem;
mod random;
mod streams;

use trainer_base::limits::WASI_HANDLES;
use trainer_base::{Fault, FaultKind};
use wasmtime::component::types::{ComponentFunc, ComponentInstance, ComponentItem, Type};
use wasmtime::component::{
    ComponentNamedList, Lift, Linker, LinkerInstance, Lower, Resource, ResourceTable, ResourceType,
    Val,
};
use wasmtime::{Engine, Result, StoreContextMut, bail};

pub(crate) use self::random::Entropy;
use self::streams::{Output, Unfinished};
use crate::imports::Context;

const PACKAGES: [&str; 6] = ["cli", "clocks", "filesystem", "io", "random", "sockets"];

/// What a guest holds. Its own types keep the kinds apart.
pub(crate) enum Handle {
    /// Ready from this reading of the guest's clock on.
    Pollable(u64),
    Input {
        path: String,
        offset: u64,
    },
    EmptyInput,
    Output(Output),
    Descriptor {
        path: String,
        is_folder: bool,
    },
    Listing {
        folder: String,
        names: std::vec::IntoIter<String>,
        bytes: usize,
    },
    Error(String),
    /// A network with nothing on it.
    Network,
}

impl Handle {
    /// What the host holds for it.
    fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Input { path, .. } | Self::Descriptor { path, .. } => path.len(),
                Self::Listing { bytes, .. } => *bytes,
                _ => 0,
            }
    }
}

type Held = Resource<Handle>;

/// One instance's state.
#[derive(Default)]
pub(crate) struct Wasi {
    pub entropy: Entropy,
    handles: ResourceTable,
    handle_count: usize,
    handle_bytes: usize,
    /// In nanoseconds.
    now: u64,
    unfinished: Unfinished,
    has_warned: bool,
}

impl Context {
    fn hand_out(&mut self, handle: Handle) -> Result<Held> {
        let (wasi, most) = (&mut self.wasi, self.limits.plugin_memory);
        wasi.handle_count += 1;
        wasi.handle_bytes += handle.bytes();
        let excess = if wasi.handle_count > WASI_HANDLES {
            format!("holds more than {WASI_HANDLES} files and streams open")
        } else if wasi.handle_bytes > most.bytes() {
            format!("holds more than {most} of folder listings (limits.plugin_memory)")
        } else {
            return Ok(wasi.handles.push(handle)?);
        };
        Err(Fault::new(FaultKind::PluginMemory, excess).into())
    }

    fn take_back(&mut self, number: u32) -> Result<()> {
        let handle = self.wasi.handles.delete(Held::new_own(number))?;
        self.wasi.handle_count -= 1;
        self.wasi.handle_bytes -= handle.bytes();
        Ok(())
    }

    fn held(&mut self, handle: &Held) -> Result<&mut Handle> {
        Ok(self.wasi.handles.get_mut(handle)?)
    }
}

/// One interface, as it is defined.
struct Interface<'a>(LinkerInstance<'a, Context>);

impl Interface<'_> {
    fn define<Params, Returned>(
        &mut self,
        name: &str,
        function: impl Fn(&mut Context, Params) -> Result<Returned> + Send + Sync + 'static,
    ) -> Result<()>
    where
        Params: ComponentNamedList + Lift + 'static,
        (Returned,): ComponentNamedList + Lower + 'static,
    {
        self.0.func_wrap(name, move |mut store, params| Ok((function(store.data_mut(), params)?,)))
    }
}

/// `io/streams` for `wasi:io/streams@0.2.6`, if that is a part of WASI that the sandbox has.
pub(crate) fn interface_of(import: &str) -> Option<&str> {
    let (interface, version) = import.strip_prefix("wasi:")?.split_once('@')?;
    let (package, _) = interface.split_once('/')?;
    (PACKAGES.contains(&package) && version.starts_with("0.2.")).then_some(interface)
}

/// Defines all that one of a component's imports asks for. The linker must allow shadowing.
pub(crate) fn link(
    linker: &mut Linker<Context>,
    engine: &Engine,
    import: &str,
    wanted: &ComponentInstance,
) -> Result<()> {
    let mut it = Interface(linker.instance(import)?);
    for (name, item) in wanted.exports(engine) {
        match item.ty {
            ComponentItem::Resource(_) => {
                let sort = ResourceType::host::<Handle>();
                it.0.resource(name, sort, |mut store, number| store.data_mut().take_back(number))?;
            }
            ComponentItem::ComponentFunc(_) => {
                let title = format!("`{name}` of {import}");
                it.0.func_new(name, move |store, function, params, results| {
                    refuse(store, &title, &function, params, results)
                })?;
            }
            _ => {}
        }
    }
    match interface_of(import).unwrap_or_default() {
        "cli/environment" => {
            it.define("get-environment", |_, ()| Ok(Vec::<(String, String)>::new()))?;
            it.define("get-arguments", |_, ()| Ok(Vec::<String>::new()))
        }
        "cli/stdin" => it.define("get-stdin", |it, ()| it.hand_out(Handle::EmptyInput)),
        "cli/stdout" => it.define("get-stdout", |it, ()| it.hand_out(Handle::Output(Output::Out))),
        "cli/stderr" => it.define("get-stderr", |it, ()| it.hand_out(Handle::Output(Output::Err))),
        "clocks/monotonic-clock" => clocks::monotonic(&mut it),
        "clocks/wall-clock" => clocks::wall(&mut it),
        "filesystem/preopens" => filesystem::preopens(&mut it),
        "filesystem/types" => filesystem::types(&mut it),
        "io/error" => streams::error(&mut it),
        "io/poll" => clocks::poll(&mut it),
        "io/streams" => streams::streams(&mut it),
        "random/random" | "random/insecure" | "random/insecure-seed" => random::all(&mut it),
        "sockets/instance-network" => {
            it.define("instance-network", |it, ()| it.hand_out(Handle::Network))
        }
        _ => Ok(()),
    }
}

/// Says no in the function's own terms, so that a guest can go on: "read-only" to a write, "access
/// denied" to a socket, "none" to a terminal. A function with no such answer, as `exit`, traps.
fn refuse(
    mut store: StoreContextMut<'_, Context>,
    title: &str,
    function: &ComponentFunc,
    params: &[Val],
    results: &mut [Val],
) -> Result<()> {
    for param in params {
        if let Val::Resource(lent) = param {
            lent.resource_drop(&mut store)?;
        }
    }
    let refusal = match function.results().next() {
        Some(Type::Option(_)) => Some(Val::Option(None)),
        Some(Type::Result(result)) => result.err().and_then(|error| {
            let Type::Enum(codes) = error else { return None };
            let code = codes.names().find(|code| ["read-only", "access-denied"].contains(code))?;
            Some(Val::Result(Err(Some(Box::new(Val::Enum(code.into()))))))
        }),
        _ => None,
    };
    let (Some(refusal), [result]) = (refusal, results) else {
        let message = format!("crashed: it called {title}, which a plugin may not");
        return Err(Fault::new(FaultKind::PluginTrap, message).into());
    };
    *result = refusal;
    Ok(())
}

fn wrong_sort<T>() -> Result<T> {
    bail!("it passed one kind of WASI handle for another")
}
