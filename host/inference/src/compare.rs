//! `trainer compare`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value};
use trainer_base::destination::Destination;
use trainer_base::output::{print_json, print_table};
use trainer_base::{ConfigError, Limits};
use trainer_checkpoint::{CONFIG, RunView};
use trainer_config::hyperparameters;
use trainer_core::Better;
use trainer_telemetry::{RunCurves, comparison_page, format_metric};

use crate::args::CompareArgs;
use crate::exit::exit_status;

#[derive(Serialize)]
struct Run {
    run: String,
    steps: u64,
    /// In the end, only the keys that differ among the runs.
    config: Map<String, Value>,
    metrics: BTreeMap<String, Outcome>,
    #[serde(skip)]
    curves: RunCurves,
}

#[derive(Serialize)]
struct Outcome {
    /// None if no checkpoint says which way the metric improves.
    best: Option<Reading>,
    last: Reading,
}

#[derive(Clone, Copy, Serialize)]
struct Reading {
    value: f64,
    step: u64,
}

impl Run {
    fn read(path: &Path) -> Result<Self, ConfigError> {
        let refuse = |why: &dyn std::fmt::Display| ConfigError::new(path.display(), why);
        let folder = RunView::new(path, &Limits::default());
        let config = folder
            .config()
            .map_err(|it| refuse(&it))?
            .ok_or_else(|| refuse(&"it is not a run folder"))?;
        let config = config.parse().map_err(|why: toml::de::Error| {
            ConfigError::new(path.join(CONFIG).display(), why.message())
        })?;
        let curves = RunCurves::read(&folder).map_err(|it| refuse(&it))?;
        let figures =
            folder.checkpoints().newest_reach().map_err(|it| refuse(&it))?.map(|it| it.figures);
        let mut directions = BTreeMap::from([("loss".to_owned(), Better::WhenLower)]);
        directions.extend(figures.into_iter().flatten().map(|it| (it.name, it.better)));

        let mut metrics = BTreeMap::<_, Outcome>::new();
        for eval in &curves.evaluations {
            for (name, value) in eval.metrics.iter() {
                let last = Reading { value, step: eval.step };
                let earlier = metrics.get(name).and_then(|it| it.best);
                let improves = value.is_finite()
                    && match directions.get(name) {
                        Some(Better::WhenLower) => earlier.is_none_or(|best| value < best.value),
                        Some(Better::WhenHigher) => earlier.is_none_or(|best| value > best.value),
                        _ => false,
                    };
                metrics.insert(
                    name.to_owned(),
                    Outcome { best: if improves { Some(last) } else { earlier }, last },
                );
            }
        }
        Ok(Self {
            run: path.to_string_lossy().into(),
            steps: curves.step,
            config: hyperparameters(&config),
            metrics,
            curves,
        })
    }
}

pub fn compare(args: &CompareArgs) -> Result<u8, ConfigError> {
    let mut runs = args.runs.iter().map(|path| Run::read(path)).collect::<Result<Vec<_>, _>>()?;
    let mut shared = runs[0].config.clone();
    shared.retain(|key, value| runs.iter().all(|run| run.config.get(key) == Some(value)));
    runs.iter_mut().for_each(|run| run.config.retain(|key, _| !shared.contains_key(key)));

    let page = args
        .out
        .as_deref()
        .map(|out| Destination::open(Some(out), args.overwrite, Limits::default().io))
        .transpose()?;
    let rows = table(&runs);
    match args.json {
        true => print_json(&serde_json::json!({ "runs": runs })),
        false => print_table("", rows.clone()),
    }
    let curves = Vec::from_iter(runs.iter().map(|it| (&*it.run, &it.curves)));
    let written =
        page.map(|page| page.fill(|out| out.write_all(comparison_page(&curves, &rows).as_bytes())));
    Ok(exit_status(written.unwrap_or(Ok(()))))
}

/// A column for each run. The first row has their names.
fn table(runs: &[Run]) -> Vec<Vec<String>> {
    let row = |title: &str, cell: &dyn Fn(&Run) -> Option<String>| {
        Vec::from_iter(
            [title.to_owned()]
                .into_iter()
                .chain(runs.iter().map(|run| cell(run).unwrap_or("-".into()))),
        )
    };
    let mut rows = vec![row("run", &|it| Some(it.run.clone()))];
    for key in BTreeSet::from_iter(runs.iter().flat_map(|run| run.config.keys())) {
        rows.push(row(key, &|run| {
            run.config.get(key).map(|it| it.as_str().map_or_else(|| it.to_string(), Into::into))
        }));
    }
    rows.push(row("steps", &|it| Some(it.steps.to_string())));
    for name in BTreeSet::from_iter(runs.iter().flat_map(|run| run.metrics.keys())) {
        let shown = |Reading { value, step }| format!("{} at step {step}", format_metric(value));
        rows.push(row(&format!("best {name}"), &|run| run.metrics.get(name)?.best.map(shown)));
        rows.push(row(&format!("last {name}"), &|run| {
            Some(format_metric(run.metrics.get(name)?.last.value))
        }));
    }
    rows
}
