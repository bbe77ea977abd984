//! `--format hf` and `peft`: a folder that transformers opens.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use serde_json::{Map, Value, json};
use trainer_base::ConfigError;
use trainer_base::destination::Destination;
use trainer_base::text::printable;
use trainer_base::watch::blocking;
use trainer_checkpoint::{CONFIG, RunDescription, RunView};
use trainer_config::Config;
use trainer_setup::TOKENIZED;
use trainer_weights::HubFile;

use super::lora::{self, Weight, Weights};
use crate::args::{ExportArgs, ExportFormat};
use crate::exit::exit_status;
use crate::stored::describe;

const MODEL_CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
/// transformers would read these, if another model had left them in the folder.
const LOADED: [&str; 6] = [
    MODEL_CONFIG,
    ADAPTER_CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
];

type Files = BTreeMap<String, Vec<u8>>;
type Keys = Map<String, Value>;

pub fn export(
    args: &ExportArgs,
    config: &Config,
    run: &RunView,
    weights: &[Vec<u8>],
) -> Result<u8, ConfigError> {
    if args.prefix.is_some() {
        return Err(ConfigError::new("--prefix", "it is only for --format safetensors"));
    }
    let (out, limit) = (&args.out, config.limits.io);
    let files = contents(args.format, config, (run, &describe(run)?), weights);
    let files = files.map_err(|why| ConfigError::new(run.path().display(), why))?;
    let mut others = [CONFIG].into_iter().chain(LOADED).filter(|&name| !files.contains_key(name));
    if let Some(name) = blocking(format!("reading {}", out.display()), limit, || {
        others.find(|name| out.join(name).exists())
    }) {
        let why = format!("it has a {name}, which is not this export's; choose another folder");
        return Err(ConfigError::new(format_args!("--out {}", out.display()), why));
    }
    let opened = files.iter().map(|(name, bytes)| {
        Ok((Destination::open(Some(&out.join(name)), args.overwrite, limit)?, bytes))
    });
    let opened = opened.collect::<Result<Vec<_>, ConfigError>>()?;
    let written =
        opened.into_iter().try_for_each(|(file, bytes)| file.fill(|to| to.write_all(bytes)));
    let names = Vec::from_iter(files.into_keys()).join(", ");
    Ok(exit_status(
        written.map(|()| {
            tracing::info!("{}", printable(&format!("wrote {names} to {}", out.display())))
        }),
    ))
}

fn contents(
    format: ExportFormat,
    config: &Config,
    (run, described): (&RunView, &RunDescription),
    stored: &[Vec<u8>],
) -> Result<Files, Box<dyn Error>> {
    let mut files =
        blocking("reading the run's kept files", config.limits.io, || kept_files(config, run))?;
    let model = files.remove(MODEL_CONFIG).ok_or(
        "transformers has no class for its model. This format is for `gpt`, `bert`, `llama`, and \
         a model of transformers that came through `fit`",
    )?;
    let mut model: Keys = serde_json::from_slice(&model)
        .map_err(|why| format!("its {MODEL_CONFIG} is damaged: {why}"))?;
    let mut weights = Weights::new();
    for file in stored {
        weights.extend(SafeTensors::deserialize(file)?.iter().map(|(name, it)| {
            (
                name.to_owned(),
                Weight { dtype: it.dtype(), shape: it.shape().into(), bytes: it.data().into() },
            )
        }));
    }

    let (weights_name, keys_name, keys) = if format == ExportFormat::Hf {
        described.lora.iter().try_for_each(|it| lora::merge(&mut weights, &it.adapters))?;
        complete(&mut model, described, config.model.is_standard("torch"));
        ("model.safetensors", MODEL_CONFIG, model.into())
    } else {
        let adaptation = described
            .lora
            .as_ref()
            .ok_or("it was trained without `model.lora`; use --format hf")?;
        let base = base_model(config, &model)
            .ok_or("it began from no pretrained model, which an adapter needs; use --format hf")?;
        let architecture = model.get("architectures").and_then(|it| it[0].as_str());
        let mut keys;
        (weights, keys) = lora::adapter(weights, adaptation, architecture.unwrap_or_default())?;
        keys["base_model_name_or_path"] = base.into();
        ("adapter_model.safetensors", ADAPTER_CONFIG, keys)
    };
    if config.data.train.is_tokenized() && !files.contains_key("tokenizer.json") {
        return Err("its kept/tokenized/tokenizer.json is missing".into());
    }
    if !files.contains_key("tokenizer_config.json") {
        tracing::warn!(
            "the run has no tokenizer; if the model needs one, save it into the same folder"
        );
    }
    let metadata = [("format".into(), "pt".into())].into();
    files.insert(weights_name.into(), safetensors::serialize(weights, Some(metadata))?);
    files.insert(keys_name.into(), serde_json::to_vec_pretty(&keys)?);
    Ok(files)
}

/// The config and the tokenizer, which the model and the dataset have kept with the run.
fn kept_files(config: &Config, run: &RunView) -> std::io::Result<Files> {
    let (model, train) = (&config.model, &config.data.train);
    // `fit` writes beside its graph, in a folder that may have moved with the run.
    let of_fit = || {
        let draft = Path::new(model.options.get("path")?.as_str()?).parent()?.file_name()?;
        Some(run.path().join("fit").join(draft).join("model/pretrained"))
    };
    let folders: [Option<PathBuf>; 2] = [
        if model.is_standard("torch") { of_fit() } else { Some(run.kept_by(&model.plugin)) },
        if train.is_tokenized() {
            Some(run.kept_by(TOKENIZED))
        } else {
            train.is_standard("text").then(|| run.kept_by("text"))
        },
    ];
    let mut files = Files::new();
    for folder in folders.into_iter().flatten().filter(|it| it.is_dir()) {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                files.insert(entry.file_name().to_string_lossy().into(), fs::read(entry.path())?);
            }
        }
    }
    Ok(files)
}

/// Adds what the run knows to the model's config.json.
fn complete(model: &mut Keys, described: &RunDescription, has_own_head: bool) {
    model.retain(|key, _| !matches!(&**key, "torch_dtype" | "_name_or_path"));
    model.insert("dtype".into(), "float32".into());
    let Some(target) =
        described.transformed.field("target").ok().filter(|it| !it.shape.contains(&None))
    else {
        return;
    };
    let is_numbered = target.classes.iter().zip(0u64..).all(|(it, at)| it.parse() == Ok(at));
    let architecture = model.get("architectures").and_then(|it| it[0].as_str()).unwrap_or_default();
    if !architecture.ends_with("Classification") || has_own_head && is_numbered {
        return;
    }
    let (names, problem) = match &target.classes[..] {
        [] => (&["value".to_owned()][..], "regression"),
        classes => (classes, "single_label_classification"),
    };
    let numbered = || names.iter().zip(0..);
    model.insert(
        "id2label".into(),
        Keys::from_iter(numbered().map(|(name, id)| (format!("{id}"), json!(name)))).into(),
    );
    model.insert(
        "label2id".into(),
        Keys::from_iter(numbered().map(|(name, id)| (name.clone(), json!(id)))).into(),
    );
    model.insert("problem_type".into(), problem.into());
    model.remove("num_labels");
}

/// As `from_pretrained` takes it: a name on the hub, or a folder.
fn base_model(config: &Config, model: &Keys) -> Option<String> {
    let Some(weights) = config.weights().ok()? else {
        let name = model.get("_name_or_path")?.as_str()?;
        return (config.model.is_standard("torch") && !name.is_empty()).then(|| name.into());
    };
    let path = Path::new(&weights.path);
    Some(match weights.path.strip_prefix(HubFile::SCHEME) {
        Some(name) => HubFile::parse(name).ok()?.repository().into(),
        None => if path.is_file() { path.parent()? } else { path }.to_string_lossy().into(),
    })
}
