//! `trainer replay`: repeats the call that caused a fault, in this one process.

mod work;

use std::process::ExitCode;

use trainer_base::command::{BAD_INPUT, FAULT};
use trainer_base::text::printable;
use trainer_base::{ConfigError, Fault, Limits, logging, watch};
use trainer_checkpoint::{CONFIG, RunView};
use trainer_config::Source;
use trainer_core::{Key, Mode};
use trainer_executor::{Call, Hardware, PlanKey, Plans, ReplayRecord, Stateful};
use trainer_loader::{Load, Pipeline};
use trainer_sandbox::{Metric, Sampler, Scheduler};
use trainer_setup::identity::Identity;
use trainer_setup::memory::Ranks;
use trainer_setup::preflight::Run;
use trainer_setup::{Resolved, preflight};
use trainer_telemetry::Console;

use crate::args::ReplayArgs;

/// A run's plugins and data, opened as they were.
struct OpenRun {
    folder: RunView,
    resolved: Resolved,
    run: Run,
    was_not_finite: bool,
}

pub fn main(args: &ReplayArgs) -> ExitCode {
    let Ok(console) = Console::start() else { return ExitCode::from(FAULT) };
    let (sink, stuck) = (console.clone(), console.clone());
    logging::start(move |line| sink.print(line));
    _ = watch::start_watchdog(move |fault| {
        stuck.close(Some(fault.to_string()));
        std::process::exit(FAULT.into());
    });
    let (status, error) = match replay(args) {
        Ok(Ok(())) => (0, None),
        Ok(Err(fault)) => (FAULT, Some(fault.to_string())),
        Err(error) => (BAD_INPUT, Some(error.to_string())),
    };
    console.close(error);
    ExitCode::from(status)
}

/// Returns the call's result, if it could be replayed.
fn replay(args: &ReplayArgs) -> Result<Result<(), Fault>, ConfigError> {
    let refuse =
        |why: &dyn std::fmt::Display| ConfigError::new(format_args!("--fault {}", args.fault), why);
    let folder = RunView::new(&args.run, &Limits::default());
    let (mut source, mut config) = Source::load(&args.run.join(CONFIG), &[])?;
    let bytes = folder.replay_record(args.fault).map_err(|error| refuse(&error))?;
    let missing =
        "there is no call to replay: the fault does not exist, involved no call, or is too old";
    let replay_record = ReplayRecord::decode(&bytes.ok_or_else(|| refuse(&missing))?)
        .map_err(|why| refuse(&why))?;
    tracing::info!("fault {} was:", args.fault);
    replay_record.report.lines().for_each(|line| tracing::info!("  {}", printable(line)));

    source.base = replay_record.origin.base;
    let found = Vec::from_iter(replay_record.origin.plugins.into_iter().filter(|it| it.exists()));
    let plugins = if args.plugins.is_empty() { &found } else { &args.plugins };
    // The plugins that are named here may be fixed ones.
    config.visit_plugins(|_, _, table| {
        table.sha256.take_if(|_| !args.plugins.is_empty());
        Ok(())
    })?;
    let resolved = Resolved::of_run(source, config, plugins, &folder)?;
    let mut identity = Identity::read(&folder, u64::MAX).map_err(|error| refuse(&error))?;
    let mut places = resolved.places();
    places.0.retain(|table, _| replay_record.call.uses(table));
    let changes = identity.verify(&places, resolved.config.limits.io);
    if !changes.is_empty() {
        return Err(refuse(&"its files have changed since the run read them").with_lines(changes));
    }
    if resolved.config.data.train.rescan {
        identity.hold_index(&folder).map_err(|error| refuse(&error))?;
    }
    if folder.checkpoints().list().is_ok_and(|entries| !entries.is_empty()) {
        _ = resolved.stored_types.set(folder.frozen_types());
    }
    folder.described().into_iter().for_each(|it| _ = resolved.preparation.set(it.preparation));
    let opened = OpenRun {
        run: preflight::check(&resolved, &mut identity, 1, (Hardware::Cpu, Ranks::ONE))?,
        resolved,
        folder,
        was_not_finite: replay_record.was_not_finite,
    };
    let outcome = opened.make(replay_record.call)?;
    if outcome.is_ok() {
        tracing::info!("it does not fail now");
    }
    Ok(outcome)
}

impl OpenRun {
    fn make(&self, call: Call) -> Result<Result<(), Fault>, ConfigError> {
        let (Self { resolved, run, .. }, data) = (self, &self.run.run_spec.network.data);
        let plans = || Plans::open(&resolved.library, &run.run_spec.network, run.run_spec.limits);
        let metric = |key: &str| {
            let is_known =
                (0..run.run_spec.metrics.len()).any(|nth| key == format!("metrics.{nth}"));
            let unknown = || ConfigError::new(key, "the run's config has no such table");
            is_known.then(|| Metric::open(&resolved.bind(key), data)).ok_or_else(unknown)
        };
        Ok(match call {
            Call::Load { set, load } => self.load(set, &load)?.map(drop),
            Call::Build(plan_key) => plans().and_then(|mut it| it.get(&plan_key)).map(drop),
            Call::Loss { batch, mode } => {
                plans().and_then(|mut it| {
                    // A plan says which outputs get gradients.
                    it.get(&PlanKey {
                        inputs: run.run_spec.network.first_inputs.clone(),
                        ..PlanKey::whole(Mode::Train, &batch)
                    })?;
                    it.compute_loss(batch, Key(0), mode).map(drop)
                })
            }
            Call::Records { metric: nth, batch } => {
                metric(&format!("metrics.{nth}"))?.and_then(|mut it| it.records(batch)).map(drop)
            }
            Call::ControlPlugin { key, saved, asks } => {
                let ask = |plugin: &mut dyn Stateful| plugin.catch_up(saved.as_deref(), &asks);
                match key.as_str() {
                    "sampler" => Sampler::open(&run.sampler(resolved), &run.sampler_data(resolved))
                        .and_then(|mut it| ask(&mut it)),
                    "scheduler" => Scheduler::open(&resolved.bind(&key), &run.groups)
                        .and_then(|mut it| ask(&mut it)),
                    _ => metric(&key)?.and_then(|mut it| ask(&mut it)),
                }
            }
            Call::Work(failed_work) => work::redo(self, &failed_work)?,
            Call::Lost { loads, failed_work } => {
                for (set, load) in loads {
                    if let Err(fault) = self.load(set, &load)? {
                        return Ok(Err(fault));
                    }
                }
                failed_work.map_or(Ok(Ok(())), |failed_work| work::redo(self, &failed_work))?
            }
        })
    }

    fn load(
        &self,
        set: usize,
        load: &Load,
    ) -> Result<Result<trainer_core::Batch, Fault>, ConfigError> {
        let source = self.run.sources.get(set);
        let source = source
            .ok_or_else(|| ConfigError::new("data.eval", "the run's config has no such table"))?;
        Ok(Pipeline::open(source).and_then(|mut it| it.load(load)).map_err(|mut fault| {
            fault.sample = fault.index.and_then(|index| self.name(set, index, load));
            fault
        }))
    }

    fn name(&self, set: usize, index: u64, load: &Load) -> Option<String> {
        Pipeline::of_dataset(&self.run.sources[set]).ok()?.name(index, load.revision.as_ref()).ok()
    }
}
