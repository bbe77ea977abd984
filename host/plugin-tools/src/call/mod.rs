//! `trainer plugin call`: what a plugin gives for chosen samples or tensors, to look at, or to hold
//! to another program's result.

mod arrays;
mod json;
mod kinds;
mod npz;
mod picture;
mod profile;

use std::path::Path;

use trainer_base::command::FAULT;
use trainer_base::destination::Destination;
use trainer_base::files::read_file;
use trainer_base::output::print_error;
use trainer_base::text::printable;
use trainer_base::{ConfigError, Limits};
use trainer_config::schema::Keys;
use trainer_core::{Batch, Error, Mode};
use trainer_packaging::PluginFile;
use trainer_sandbox::Kind;
use trainer_setup::sandbox;

use self::kinds::Request;
use crate::args::CallArgs;
use crate::failure::Failure;
use crate::harness::{Harness, Harnesses};

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Json,
    Npz,
    Png,
}

impl Format {
    fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "json" => Some(Self::Json),
            "npz" => Some(Self::Npz),
            "png" => Some(Self::Png),
            _ => None,
        }
    }
}

pub fn main(args: &CallArgs) -> Result<u8, ConfigError> {
    let out = args.out.as_deref().filter(|&path| path != "-");
    let format = out.map_or(Some(Format::Json), Format::of);
    let format =
        format.ok_or_else(|| ConfigError::new("--out", "name a .json, .npz or .png file"))?;
    let (kind, mut harness) = choose(args)?;
    harness.loads_weights = true;
    refuse_idle_flags(args, kind, format)?;
    let destination = Destination::open(out, args.overwrite, harness.limits().io)?;
    let given = args.tensors.as_deref().map(|path| read_tensors(path, &harness)).transpose()?;
    let profiler = args.profile.then(|| harness.subject.attach_profiler());

    let (samples, has_parameters) = (&args.samples[..], format == Format::Npz);
    let request = Request { samples, given, epoch: args.epoch, mode: args.mode, has_parameters };
    let called = kinds::prepare(kind, &harness, &request).and_then(|mut call| {
        let arrays = call()?;
        profiler.iter().try_for_each(|profiler| profile::repeat(profiler, &mut call))?;
        Ok(arrays)
    });
    let arrays = match called {
        Ok(arrays) => arrays,
        Err(Failure::Fault(fault)) => {
            print_error(format_args!("error: {fault}"));
            return Ok(FAULT);
        }
        Err(Failure::BadInput(error)) => return Err(error),
        Err(Failure::Wrong(why)) => return Err(ConfigError::new(&harness.title, why)),
        Err(Failure::Skip(why)) => return Err(ConfigError::new(&harness.title, why)),
    };

    let encoded = match format {
        Format::Json => json::encode(&arrays),
        Format::Npz => npz::encode(&arrays),
        Format::Png => picture::encode(&arrays, harness.limits().image_pixels),
    };
    let bytes = encoded.map_err(|error| ConfigError::new("--out", error))?;
    let written = destination.fill(|out| out.write_all(&bytes));
    written.map_err(|fault| ConfigError::new("--out", &fault.message))?;
    if let Some(out) = out {
        print_error(format_args!("wrote {}", printable(&out.to_string_lossy())));
    }
    profiler
        .map_or(Ok(()), profile::print)
        .map_err(|why| ConfigError::new("--profile", why))
        .map(|()| 0)
}

/// The kind and the table that are meant.
fn choose(args: &CallArgs) -> Result<(Kind, Harness), ConfigError> {
    let file = PluginFile::find(&args.trial.file)?;
    let refuse = |why: String| ConfigError::new(file.origin(), why);
    let sandbox = sandbox(Limits::default(), &Default::default())?;
    let plugin = sandbox.admit(&file.name, &file.wasm).map_err(|why| refuse(why.to_string()))?;
    let harnesses = Harnesses::find(&file, &args.trial)?;
    let kinds = plugin.manifest.kinds.iter().filter(|&&it| args.kind.is_none_or(|kind| kind == it));
    let (kinds, mut tables) = (Vec::from_iter(kinds.copied()), Vec::new());
    for &kind in &kinds {
        tables.extend(harnesses.of_config(kind)?.into_iter().map(|harness| (kind, harness)));
    }
    if let Some(key) = &args.table {
        let known = Vec::from_iter(tables.iter().map(|(_, it)| &*it.key)).join(", ");
        let why = format!("it is not among the plugin's tables in the config: [{known}]");
        let found = tables.into_iter().find(|(_, harness)| harness.key == *key);
        return found.ok_or_else(|| ConfigError::new(format_args!("--table {key}"), why));
    }
    let is_clear = tables.iter().all(|(kind, _)| *kind == tables[0].0);
    match (tables.into_iter().next(), &kinds[..]) {
        (Some(first), _) if is_clear => Ok(first),
        (_, []) => Err(ConfigError::new("--kind", "the plugin is not one")),
        (None, &[kind]) => {
            let schema = plugin.schema(kind).map_err(|fault| refuse(fault.message.clone()))?;
            let keys = Keys::parse(&schema).map_err(refuse)?;
            let first = harnesses.synthetic(kind, &keys).next().expect("there is a first sort");
            first.map(|mut tables| (kind, tables.remove(0)))
        }
        _ => Err(refuse("it is several kinds of plugin, so pass --kind".into())),
    }
}

fn refuse_idle_flags(args: &CallArgs, kind: Kind, format: Format) -> Result<(), ConfigError> {
    let (is_of_samples, is_of_run) = (
        matches!(kind, Kind::Dataset | Kind::Transform),
        matches!(kind, Kind::Sampler | Kind::Scheduler),
    );
    let idle = [
        ("--samples", !args.samples.is_empty() && is_of_run),
        ("--tensors", args.tensors.is_some() && (is_of_run || kind == Kind::Dataset)),
        ("--epoch", args.epoch > 0 && kind == Kind::Scheduler),
        ("--mode", args.mode.is_some() && (is_of_run || is_of_samples)),
        ("a .png", format == Format::Png && !is_of_samples),
    ];
    let found = idle.into_iter().find(|(_, is_idle)| *is_idle);
    found.map_or(Ok(()), |(flag, _)| {
        Err(ConfigError::new(flag, format_args!("it is not for a {kind}")))
    })
}

fn read_tensors(path: &Path, harness: &Harness) -> Result<Batch, ConfigError> {
    let refuse = |why: Error| ConfigError::new(format_args!("--tensors {}", path.display()), why);
    let Limits { plugin_result, io, .. } = harness.limits();
    let bytes = read_file(path, plugin_result.0, io).map_err(|why| refuse(Error::new(why)))?;
    let tensors = match Format::of(path) {
        Some(Format::Npz) => npz::decode(&bytes, plugin_result),
        Some(Format::Json) => {
            let data = match harness.key.contains(".transforms.") {
                true => harness.pipeline(harness.set(), harness.place()),
                false => harness.data(Mode::Train),
            };
            json::decode(&bytes, data.map_err(|fault| harness.refuse(&fault))?.description())
        }
        _ => Err(Error::new("name a .npz or .json file")),
    };
    tensors.and_then(arrays::as_batch).map_err(refuse)
}
