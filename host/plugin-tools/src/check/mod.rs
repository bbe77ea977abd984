//! `trainer plugin check`: the conformance suite. It makes the calls that a run would, and then
//! those that a run makes only after a fault or on another thread.

mod dataset;
mod habits;
mod loss;
mod metric;
mod model;
mod network;
mod report;
mod rig;
mod sampler;
mod scheduler;
mod table;
mod transform;

use serde_json::json;
use trainer_base::command::FAULT;
use trainer_base::output::{say, say_json};
use trainer_base::{Fault, Limits, Refusal};
use trainer_config::schema::Keys;
use trainer_sandbox::{Kind, Plugin, Unfit};
use trainer_setup::sandbox;

use self::report::{Check, Exam, Flaw, Status};
use self::rig::{Rig, Rigs};
use crate::args::CheckArgs;
use crate::plugin_file::PluginFile;

pub fn main(args: &CheckArgs) -> Result<u8, Refusal> {
    let (file, sandbox) = (PluginFile::find(&args.file)?, sandbox(Limits::default())?);
    let mut findings = Vec::new();
    let mut record = |title: String, exam: Exam| {
        if !args.json {
            say(trainer_base::text::printable(&title));
            exam.findings.iter().for_each(report::Finding::say);
        }
        findings.extend(exam.findings);
    };

    let (whole, plugin) = examine_file(sandbox.admit(&file.name, &file.wasm));
    record(format!("{} ({})", file.name, file.origin()), whole);
    if let Some(plugin) = &plugin {
        let (rigs, kinds) = (Rigs::find(&file, args)?, &plugin.manifest.kinds);
        if let Some(kind) = args.kind.iter().find(|kind| !kinds.contains(kind)) {
            return Err(Refusal::new(format_args!("--kind {kind}"), "the plugin is not one"));
        }
        for &kind in kinds.iter().filter(|kind| args.kind.is_empty() || args.kind.contains(kind)) {
            let (setting, exam) = examine_kind(plugin, kind, &rigs)?;
            record(format!("as a {kind}{setting}"), exam);
        }
    }

    let count = |status| findings.iter().filter(|it| it.status == status).count();
    let [passed, failed, skipped] = [Status::Passed, Status::Failed, Status::Skipped].map(count);
    if args.json {
        let (name, hash) = (&file.name, file.sha256());
        say_json(
            &json!({ "name": name, "sha256": hash, "passed": failed == 0, "checks": findings }),
        );
    } else {
        say(format_args!("{passed} passed, {failed} failed, {skipped} skipped"));
    }
    Ok(if failed == 0 { 0 } else { FAULT })
}

fn examine_file(admitted: Result<Plugin, Unfit>) -> (Exam, Option<Plugin>) {
    let mut exam = Exam::new(None);
    match &admitted {
        Ok(Plugin { manifest, .. }) => {
            let wasi = manifest.imports.iter().filter(|it| it.starts_with("wasi:")).count();
            let ours = manifest.imports.len() - wasi;
            exam.check(Check::Contract, || Ok(manifest.contract.clone()));
            exam.check(Check::Imports, || Ok(format!("{ours} of trainer's, {wasi} of WASI's")));
        }
        Err(unfit) => {
            let check = if let Unfit::Import(_) = unfit { Check::Imports } else { Check::Contract };
            exam.check(check, || Err(Flaw::Wrong(unfit.to_string())));
        }
    }
    (exam, admitted.ok())
}

/// Also says where the plugin's table and data came from.
fn examine_kind(plugin: &Plugin, kind: Kind, rigs: &Rigs) -> Result<(String, Exam), Refusal> {
    let mut begun = Exam::new(Some(kind));
    let Some(keys) = begun.obtain(Check::Keys, || table::read_keys(plugin, kind)) else {
        return Ok((String::new(), begun));
    };
    let on = |rig: Rig| -> Result<_, Refusal> {
        let mut exam = begun.clone();
        examine_on(&rig, kind, &keys, &mut exam).map_err(|fault| rig.refuse(&fault))?;
        Ok((format!(", {}", rig.title), exam))
    };
    if let Some(rig) = rigs.of_config(kind)? {
        return on(rig);
    }

    // A plugin may well be for one sort of data, so it is judged on the first that it takes.
    let mut first_reason = None;
    for rig in rigs.synthetic(kind, &keys) {
        let reason = match rig.and_then(on) {
            Ok((title, exam)) => match exam.declined() {
                Some(fault) => [fault.message.clone()].into_iter().chain(fault.details()).collect(),
                None => return Ok((title, exam)),
            },
            Err(refusal) => vec![refusal.to_string()],
        };
        first_reason.get_or_insert(reason);
    }
    let advice = "it does not work on synthetic data, so pass a --config that uses it";
    let refusal = Refusal::new(format_args!("{} as a {kind}", plugin.name), advice);
    Err(refusal.with_lines(first_reason.unwrap_or_default()))
}

/// A fault is one of the rig's other plugins.
fn examine_on(rig: &Rig, kind: Kind, keys: &Keys, exam: &mut Exam) -> Result<(), Fault> {
    let examine = match kind {
        Kind::Dataset => dataset::examine,
        Kind::Transform => transform::examine,
        Kind::Sampler => sampler::examine,
        Kind::Model => model::examine,
        Kind::Loss => loss::examine,
        Kind::Metric => metric::examine,
        Kind::Scheduler => scheduler::examine,
    };
    examine(rig, keys, exam)
}
