//! `trainer export`.

mod folder;
mod lora;

use std::collections::BTreeSet;

use trainer_base::ConfigError;
use trainer_base::destination::Destination;
use trainer_base::text::printable;
use trainer_checkpoint::{CONFIG, RunView, class_names, select_weights};
use trainer_config::Source;

use crate::args::{ExportArgs, ExportFormat};
use crate::exit::exit_status;
use crate::weights;

pub fn export(args: &ExportArgs) -> Result<u8, ConfigError> {
    let (_, config) = Source::load(&args.weights.run.join(CONFIG), &[])?;
    let run = RunView::new(&args.weights.run, &config.limits);
    let chosen = weights::choose(&args.weights, &config)?;
    let files =
        chosen.files.contents().map_err(|why| ConfigError::new(run.path().display(), why))?;
    if args.format != ExportFormat::Safetensors {
        return folder::export(args, &config, &run, &files);
    }

    let module = args.prefix.as_deref().unwrap_or_default().trim_end_matches('.');
    let prefix = if module.is_empty() { String::new() } else { format!("{module}.") };
    let described = run.described();
    if described.as_ref().is_some_and(|it| it.preparation.statistics.contains_key("target")) {
        tracing::warn!(
            "these weights predict a scaled label; description.json has its mean and deviation"
        );
    }
    let are_names =
        |classes: &&[String]| classes.iter().zip(0u64..).any(|(it, at)| it.parse() != Ok(at));
    let classes = described.as_ref().and_then(|it| class_names(&it.transformed)).filter(are_names);
    let (mut taken, mut modules) = (0, BTreeSet::new());

    let file = select_weights(&files, classes, |name| {
        modules.extend(name.match_indices('.').take(2).map(|(end, _)| name[..end].to_owned()));
        name.strip_prefix(&prefix).inspect(|_| taken += 1).map(str::to_owned)
    });
    let file = file.map_err(|error| ConfigError::new(args.weights.run.display(), error))?;
    if taken == 0 {
        let known = Vec::from_iter(modules.into_iter().take(30)).join(", ");
        let why = format!("no tensor's name starts with `{prefix}`; among the modules are {known}");
        return Err(ConfigError::new("--prefix", why));
    }
    let destination = Destination::open(Some(&args.out), args.overwrite, config.limits.io)?;
    let written = destination.fill(|out| out.write_all(&file));
    let shown = printable(&args.out.to_string_lossy());
    Ok(exit_status(written.map(|()| tracing::info!("wrote {taken} tensors to {shown}"))))
}
