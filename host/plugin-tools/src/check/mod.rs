//! `trainer plugin check`: the conformance suite. It makes the calls that a run would, and then
//! those that a run makes only after a fault or on another thread.

mod collation;
mod dataset;
mod geometry;
mod independence;
mod loss;
mod masking;
mod metric;
mod model;
mod probe;
mod report;
mod resources;
mod sampler;
mod samples;
mod scheduler;
mod stateful;
mod stateless;
mod table;
mod targets;
mod transform;
mod values;

use std::time::Duration;

use serde_json::json;
use trainer_base::command::FAULT;
use trainer_base::output::{print_json, print_line};
use trainer_base::{ConfigError, Fault, Limits};
use trainer_config::schema::Keys;
use trainer_packaging::PluginFile;
use trainer_sandbox::{Kind, LoadError, Plugin};
use trainer_setup::sandbox;

use self::report::{Check, CheckLog, Fact, Finding, Status};
use crate::args::CheckArgs;
use crate::failure::Failure;
use crate::harness::{Harness, Harnesses};

/// Prints each table's checks as they end, unless it is for JSON.
struct Report {
    is_printed: bool,
    findings: Vec<Finding>,
    facts: Vec<Fact>,
}

impl Report {
    fn add(&mut self, title: String, log: CheckLog) {
        if self.is_printed {
            print_line(trainer_base::text::printable(&title));
            log.findings.iter().for_each(Finding::print);
            log.facts.iter().for_each(Fact::print);
        }
        self.findings.extend(log.findings);
        self.facts.extend(log.facts);
    }

    fn count(&self, status: Status) -> usize {
        self.findings.iter().filter(|it| it.status == status).count()
    }
}

pub fn main(args: &CheckArgs) -> Result<u8, ConfigError> {
    let (file, sandbox) =
        (PluginFile::find(&args.trial.file)?, sandbox(Limits::default(), &Default::default())?);
    let mut report = Report { is_printed: !args.json, findings: Vec::new(), facts: Vec::new() };
    let (whole, plugin) = examine_file(sandbox.admit(&file.name, &file.wasm));
    report.add(format!("{} ({})", file.name, file.origin()), whole);
    if let Some(plugin) = &plugin {
        let (harnesses, kinds) = (Harnesses::find(&file, &args.trial)?, &plugin.manifest.kinds);
        if let Some(kind) = args.kind.iter().find(|kind| !kinds.contains(kind)) {
            return Err(ConfigError::new(format_args!("--kind {kind}"), "the plugin is not one"));
        }
        for &kind in kinds.iter().filter(|kind| args.kind.is_empty() || args.kind.contains(kind)) {
            match examine_kind(plugin, (kind, args.all), &harnesses, &mut report) {
                // A mistake that has been reported may be what stops the rest of the config.
                Err(error) if report.count(Status::Failed) > 0 => {
                    tracing::warn!("as a {kind}, it is not checked to the end: {error}");
                }
                other => other?,
            }
        }
    }

    let [passed, failed, skipped] =
        [Status::Passed, Status::Failed, Status::Skipped].map(|it| report.count(it));
    if args.json {
        print_json(&json!({
            "name": file.name,
            "sha256": file.sha256(),
            "passed": failed == 0,
            "checks": report.findings,
            "facts": report.facts,
        }));
    } else {
        print_line(format_args!("{passed} passed, {failed} failed, {skipped} skipped"));
    }
    Ok(if failed == 0 { 0 } else { FAULT })
}

fn examine_file(admitted: Result<Plugin, LoadError>) -> (CheckLog, Option<Plugin>) {
    let mut log = CheckLog::default();
    match &admitted {
        Ok(Plugin { manifest, .. }) => {
            let wasi = manifest.imports.iter().filter(|it| it.starts_with("wasi:")).count();
            let ours = manifest.imports.len() - wasi;
            log.check(Check::Contract, || Ok(manifest.contract.clone()));
            log.check(Check::Imports, || Ok(format!("{ours} of trainer's, {wasi} of WASI's")));
        }
        Err(error) => {
            let check =
                if let LoadError::Import(_) = error { Check::Imports } else { Check::Contract };
            log.check(check, || Err(Failure::Wrong(error.to_string())));
        }
    }
    (log, admitted.ok())
}

/// How long the tables of a kind may take, between them, over their samples, classes, epochs or steps.
fn patience(plugin: &Plugin, kind: Kind) -> Duration {
    let reads_samples = |kind: &&Kind| matches!(kind, Kind::Dataset | Kind::Transform);
    match reads_samples(&&kind) {
        true => {
            Duration::from_secs(4)
                / plugin.manifest.kinds.iter().filter(reads_samples).count() as u32
        }
        // What these are asked is asked again, several times.
        false => Duration::from_secs(1),
    }
}

fn examine_kind(
    plugin: &Plugin,
    (kind, tries_all): (Kind, bool),
    harnesses: &Harnesses,
    report: &mut Report,
) -> Result<(), ConfigError> {
    let mut begun = CheckLog { kind: Some(kind), ..CheckLog::default() };
    let Some(keys) = begun.obtain(Check::Keys, || table::read_keys(plugin, kind)) else {
        report.add(format!("as a {kind}"), begun);
        return Ok(());
    };
    let patience = (!tries_all).then(|| patience(plugin, kind));
    let on = |mut harness: Harness, tables: usize| -> Result<_, ConfigError> {
        let mut log = CheckLog { table: Some(harness.key.clone()), ..begun.clone() };
        harness.patience = patience.map(|it| it / tables as u32);
        examine_on(&harness, kind, &keys, &mut log).map_err(|fault| harness.refuse(&fault))?;
        Ok((format!("as a {kind}, {}", harness.title), log))
    };
    let own = harnesses.of_config(kind)?;
    if let tables @ 1.. = own.len() {
        let mut logs = own.into_iter().map(|it| on(it, tables));
        return logs.try_for_each(|it| it.map(|(title, log)| report.add(title, log)));
    }

    // A plugin may well be for one sort of data, so it is checked on the first that it takes.
    let mut first_reason = None;
    for sort in harnesses.synthetic(kind, &keys) {
        let logs: Result<Vec<_>, _> = sort.and_then(|all| {
            let tables = all.len();
            all.into_iter().map(|it| on(it, tables)).collect()
        });
        let reason = match logs {
            Ok(logs) => match logs[0].1.declined() {
                Some(fault) => [fault.message.clone()].into_iter().chain(fault.details()).collect(),
                None => {
                    logs.into_iter().for_each(|(title, log)| report.add(title, log));
                    return Ok(());
                }
            },
            Err(error) => vec![error.to_string()],
        };
        first_reason.get_or_insert(reason);
    }
    let advice = "it does not work on synthetic data, so pass a --config that uses it";
    let error = ConfigError::new(format_args!("{} as a {kind}", plugin.name), advice);
    Err(error.with_lines(first_reason.unwrap_or_default()))
}

/// A fault from here is in one of the harness's other plugins.
fn examine_on(harness: &Harness, kind: Kind, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let examine = match kind {
        Kind::Dataset => dataset::examine,
        Kind::Transform => transform::examine,
        Kind::Sampler => sampler::examine,
        Kind::Model => model::examine,
        Kind::Loss => loss::examine,
        Kind::Metric => metric::examine,
        Kind::Scheduler => scheduler::examine,
    };
    examine(harness, keys, log)
}
