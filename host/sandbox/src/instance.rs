//! One instance in its own store, and the conversion of its errors into faults.

use std::fmt::Display;
use std::io::ErrorKind;
use std::sync::Arc;

use trainer_base::profile::{
    PluginId, {self},
};
use trainer_base::text::clipped;
use trainer_base::watch::note_progress;
use trainer_base::{Fault, FaultKind, Limits, thread_status};
use trainer_core::wire::Wire;
use wasmtime::component::{
    InstancePre, {self},
};
use wasmtime::{FrameInfo, Store, Trap, UpdateDeadline, WasmBacktrace};

use crate::admission::causes;
use crate::bindings::exports::trainer::plugin::{stacks, transform_graph};
use crate::bindings::trainer::plugin::types;
use crate::imports::Context;
use crate::profiler::Profiler;
use crate::{Digests, FieldsAttributes, Grants, Kind, Plugin, stack};

const FRAMES_SHOWN: usize = 4;
/// Of a trace that a plugin gives itself, as Python's do.
const TRACE_SHOWN: usize = 20;

/// What an export gives, unless it traps.
pub(crate) type Returned<W> = wasmtime::Result<Result<W, types::Error>>;

/// A plugin with its config table, as JSON, and the paths that the table grants.
#[derive(Clone)]
pub struct Binding {
    pub plugin: Plugin,
    pub config: String,
    pub grants: Grants,
    /// The digests that its reads are checked against, and added to.
    pub digests: Option<Arc<Digests>>,
    /// What it is told of the fields.
    pub fields: FieldsAttributes,
    /// As in its [`PluginSpec`](crate::PluginSpec).
    pub python: Option<Vec<String>>,
    /// For a sampler: the sizes of the pieces in which the loss gets a full step.
    pub micro_batches: Arc<[usize]>,
}

impl Binding {
    pub fn new(plugin: Plugin, config: String, grants: Grants) -> Self {
        Self {
            plugin,
            config,
            grants,
            digests: None,
            fields: FieldsAttributes::new(),
            python: None,
            micro_batches: Arc::default(),
        }
    }

    /// It samples every instance that is opened from now on.
    pub fn attach_profiler(&mut self) -> Profiler {
        let profiler =
            Profiler::new(self.plugin.name.clone(), self.plugin.code.component().clone());
        self.plugin.environment.profiler.insert(profiler).clone()
    }

    pub fn limits(&self) -> &Limits {
        &self.plugin.environment.limits
    }

    /// For a trial: what the plugin logs, or asks the host to keep, is thrown away.
    #[must_use]
    pub fn muted(mut self) -> Self {
        self.plugin.environment.keeper = Arc::new(|_, _, _| Ok(()));
        self.plugin.environment.is_muted = true;
        self
    }

    /// A fault that blames the plugin, as a `kind`, for something it returned.
    pub fn broke_contract(&self, kind: Kind, how: impl Display) -> Fault {
        kind.blame(&self.plugin.name, FaultKind::Contract, format!(" broke its contract: {how}"))
    }
}

/// The exports of one interface.
pub(crate) trait Exports: Sized {
    const KIND: Kind;
    fn find(
        code: &InstancePre<Context>,
        store: &mut Store<Context>,
        instance: &component::Instance,
    ) -> wasmtime::Result<Self>;
}

pub(crate) struct Instance<E> {
    store: Store<Context>,
    exports: E,
    /// A dataset may have it.
    pub stacks: Option<Arc<stacks::Guest>>,
    /// And a transform this.
    pub graph: Option<Arc<transform_graph::Guest>>,
    plugin_id: Arc<PluginId>,
}

impl<E: Exports> Instance<E> {
    pub fn new(binding: &Binding) -> Result<Self, Fault> {
        let Binding {
            plugin: Plugin { name, code, environment, .. }, grants, digests, fields, ..
        } = binding;
        let files = (grants.clone(), digests.clone());
        let mut store = Store::new(
            code.engine(),
            Context::new((name, E::KIND), environment, files, fields.clone()),
        );
        store.data_mut().micro_batches = binding.micro_batches.clone();
        store.limiter(|context| context);
        store.set_hostcall_fuel(environment.limits.plugin_result.bytes());
        let profiler = environment.profiler.clone();
        store.epoch_deadline_callback(move |mut store| {
            profiler.iter().for_each(|profiler| profiler.sample(&store));
            let Context { call, limits, .. } = store.data_mut();
            call.clock.check(limits)?;
            Ok(UpdateDeadline::Continue(1))
        });
        store.set_epoch_deadline(1);
        let instance = stack::with_room(&environment.limits, || code.instantiate(&mut store));
        let found = instance.and_then(|instance| {
            let stacks = stacks::GuestIndices::new(code).ok().filter(|_| E::KIND == Kind::Dataset);
            let stacks = stacks.map(|it| it.load(&mut store, &instance)).transpose()?;
            let graph = transform_graph::GuestIndices::new(code).ok();
            let graph = graph.map(|it| it.load(&mut store, &instance)).transpose()?;
            Ok((E::find(code, &mut store, &instance)?, stacks.map(Arc::new), graph.map(Arc::new)))
        });
        match found {
            Ok((exports, stacks, graph)) => {
                let (kind, plugin) = (E::KIND.to_string(), store.data().plugin.to_string());
                Ok(Self {
                    store,
                    exports,
                    stacks,
                    graph,
                    plugin_id: PluginId { kind, plugin }.into(),
                })
            }
            Err(error) => Err(trapped(&mut store, &error)),
        }
    }

    pub fn context(&mut self) -> &mut Context {
        self.store.data_mut()
    }

    /// Calls an export under a fresh deadline, and lifts its result.
    pub fn call<W, T: Wire<W>>(
        &mut self,
        export: impl FnOnce(&E, &mut Store<Context>) -> Returned<W>,
    ) -> Result<T, Fault> {
        self.call_keyed(&[], export)
    }

    /// As [`call`](Self::call), with a number for each sample, or one for all, to key its randomness.
    pub fn call_keyed<W, T: Wire<W>>(
        &mut self,
        rng_keys: &[u64],
        export: impl FnOnce(&E, &mut Store<Context>) -> Returned<W>,
    ) -> Result<T, Fault> {
        self.context().begin_call(rng_keys);
        self.store.set_epoch_deadline(1);
        let (title, limits) = (self.store.data().title.clone(), self.store.data().limits);
        let call = || stack::with_room(&limits, || export(&self.exports, &mut self.store));
        let call = || thread_status::within(&title, call);
        let outcome = profile::time_plugin(&self.plugin_id, call);
        note_progress();
        self.context().flush_output();
        let context = self.store.data();
        if let Some((path, file)) = &context.files.changed {
            let predicate = format!(": {path} has changed since the run first read it");
            let mut fault = E::KIND.blame(&context.plugin, FaultKind::Mismatch, predicate);
            (fault.missing_file, fault.file_is_shared) = (true, !context.files.is_one_sample(file));
            return Err(match fault.file_is_shared {
                true => fault.noting("Restore the file, and the run can continue."),
                false => fault,
            });
        }
        match outcome {
            Ok(Ok(wire)) => T::lift(wire).map_err(|error| self.broke_contract(error)),
            Ok(Err(types::Error { message, key, trace })) => {
                let kind = match context.call.file_error {
                    None | Some(ErrorKind::PermissionDenied) => FaultKind::PluginError,
                    Some(_) => FaultKind::Io,
                };
                let mut fault = E::KIND.blame(&context.plugin, kind, format!(": {message}"));
                fault.key = key.map(clipped);
                fault.backtrace = trace.into_iter().take(TRACE_SHOWN).map(clipped).collect();
                fault.missing_file = context.call.file_error == Some(ErrorKind::NotFound);
                fault.file_is_shared = context.files.misses_part;
                let unopened = context.call.unopened.clone();
                fault
                    .notes
                    .extend(unopened.filter(|_| context.call.file_error.is_some()).map(clipped));
                Err(fault)
            }
            Err(error) => Err(trapped(&mut self.store, &error)),
        }
    }

    pub fn memory(&self) -> usize {
        self.store.data().memory
    }

    /// The place, in the last call's list, of the sample that the guest said it was working on.
    pub fn current_sample(&self) -> Option<usize> {
        self.store.data().call.current_sample
    }

    pub fn broke_contract(&self, how: impl Display) -> Fault {
        let plugin = &self.store.data().plugin;
        E::KIND.blame(plugin, FaultKind::Contract, format!(" broke its contract: {how}"))
    }

    /// Checks that a list has an item for each one asked for.
    pub fn counted<T>(&self, items: Vec<T>, wanted: usize, what: &str) -> Result<Vec<T>, Fault> {
        match items.len() {
            given if given == wanted => Ok(items),
            given => Err(self.broke_contract(format_args!("it gave {given} {what} for {wanted}"))),
        }
    }
}

fn trapped(store: &mut Store<Context>, error: &wasmtime::Error) -> Fault {
    let (overflow, context) = (stack::overflow(store, error), store.data());
    let (kind, predicate) = if let Some(limit) = error.downcast_ref::<Fault>() {
        (limit.kind, limit.message.clone())
    } else if let Some(cause) = overflow.as_ref().or(context.call.panic_message.as_ref()) {
        (FaultKind::PluginTrap, format!("crashed: {cause}"))
    } else if let Some(trap) = error.downcast_ref::<Trap>() {
        (FaultKind::PluginTrap, format!("crashed: {trap}"))
    } else if causes(error).contains("fuel") {
        // wasmtime has no public type for this error.
        let most = context.limits.plugin_result;
        (FaultKind::Contract, format!("returned more than {most} at once (limits.plugin_result)"))
    } else {
        (FaultKind::Contract, format!("broke its contract: {}", error.root_cause()))
    };
    let mut fault = context.kind.blame(&context.plugin, kind, format!(" {predicate}"));
    if let Some(backtrace) = error.downcast_ref::<WasmBacktrace>() {
        let mut frames: Vec<_> = backtrace.frames().iter().flat_map(authors_frames).collect();
        frames.dedup();
        fault.backtrace = frames.into_iter().take(FRAMES_SHOWN).map(clipped).collect();
    }
    fault
}

/// A frame's source lines, inlined ones too, less those of Rust's own libraries and of the SDK.
fn authors_frames(frame: &FrameInfo) -> Vec<String> {
    let lines = frame.symbols().iter().filter_map(|symbol| {
        let (file, line) = (symbol.file()?.trim_start_matches("./"), symbol.line()?);
        let is_plumbing =
            ["/rustc/", "/rust/deps/", "library/", "plugin-sdk/", "trainer-sdk", "trainer_sdk/"]
                .iter()
                .any(|part| file.contains(part));
        let function = symbol.name().or(frame.func_name()).unwrap_or("?");
        let name = rustc_demangle::demangle(function);
        let is_generated =
            function.starts_with("export_") || function.starts_with("trainer:plugin/");
        (!is_plumbing && !is_generated).then(|| format!("{name:#} ({file}:{line})"))
    });
    lines.collect()
}
