//! `trainer plugin check`: the conformance suite. It makes the calls that a run would, and then
//! those that a run makes only after a fault or on another thread.

mod dataset;
mod harness;
mod invariants;
mod loss;
mod metric;
mod model;
mod network;
mod report;
mod sampler;
mod scheduler;
mod table;
mod transform;

use serde_json::json;
use trainer_base::command::FAULT;
use trainer_base::output::{print_json, print_line};
use trainer_base::{ConfigError, Fault, Limits};
use trainer_config::schema::Keys;
use trainer_sandbox::{Kind, LoadError, Plugin};
use trainer_setup::sandbox;

use self::harness::{Harness, Harnesses};
use self::report::{Check, CheckLog, Failure, Status};
use crate::args::CheckArgs;
use crate::plugin_file::PluginFile;

pub fn main(args: &CheckArgs) -> Result<u8, ConfigError> {
    let (file, sandbox) =
        (PluginFile::find(&args.file)?, sandbox(Limits::default(), &Default::default())?);
    let mut findings = Vec::new();
    let mut record = |title: String, log: CheckLog| {
        if !args.json {
            print_line(trainer_base::text::printable(&title));
            log.findings.iter().for_each(report::Finding::print);
        }
        findings.extend(log.findings);
    };

    let (whole, plugin) = examine_file(sandbox.admit(&file.name, &file.wasm));
    record(format!("{} ({})", file.name, file.origin()), whole);
    if let Some(plugin) = &plugin {
        let (harnesses, kinds) = (Harnesses::find(&file, args)?, &plugin.manifest.kinds);
        if let Some(kind) = args.kind.iter().find(|kind| !kinds.contains(kind)) {
            return Err(ConfigError::new(format_args!("--kind {kind}"), "the plugin is not one"));
        }
        for &kind in kinds.iter().filter(|kind| args.kind.is_empty() || args.kind.contains(kind)) {
            let (setting, log) = examine_kind(plugin, kind, &harnesses)?;
            record(format!("as a {kind}{setting}"), log);
        }
    }

    let count = |status| findings.iter().filter(|it| it.status == status).count();
    let [passed, failed, skipped] = [Status::Passed, Status::Failed, Status::Skipped].map(count);
    if args.json {
        let (name, hash) = (&file.name, file.sha256());
        print_json(
            &json!({ "name": name, "sha256": hash, "passed": failed == 0, "checks": findings }),
        );
    } else {
        print_line(format_args!("{passed} passed, {failed} failed, {skipped} skipped"));
    }
    Ok(if failed == 0 { 0 } else { FAULT })
}

fn examine_file(admitted: Result<Plugin, LoadError>) -> (CheckLog, Option<Plugin>) {
    let mut log = CheckLog::new(None);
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

/// Also says where the plugin's table and data came from.
fn examine_kind(
    plugin: &Plugin,
    kind: Kind,
    harnesses: &Harnesses,
) -> Result<(String, CheckLog), ConfigError> {
    let mut begun = CheckLog::new(Some(kind));
    let Some(keys) = begun.obtain(Check::Keys, || table::read_keys(plugin, kind)) else {
        return Ok((String::new(), begun));
    };
    let on = |harness: Harness| -> Result<_, ConfigError> {
        let mut log = begun.clone();
        examine_on(&harness, kind, &keys, &mut log).map_err(|fault| harness.refuse(&fault))?;
        Ok((format!(", {}", harness.title), log))
    };
    if let Some(harness) = harnesses.of_config(kind)? {
        return on(harness);
    }

    // A plugin may well be for one sort of data, so it is checked on the first that it takes.
    let mut first_reason = None;
    for harness in harnesses.synthetic(kind, &keys) {
        let reason = match harness.and_then(on) {
            Ok((title, log)) => match log.declined() {
                Some(fault) => [fault.message.clone()].into_iter().chain(fault.details()).collect(),
                None => return Ok((title, log)),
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
