//! `trainer gpu-plan`: what one step of a config launches on a GPU, counted or timed.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;
use trainer_base::command::FAULT;
use trainer_base::output::{print_error, print_json, print_line, print_table};
use trainer_base::text::printable;
use trainer_base::{ConfigError, Limits};
use trainer_collective::tree::subtrees;
use trainer_config::Source;
use trainer_control::Work;
use trainer_core::{Error, ensure};
use trainer_cuda::{Cuda, Gpu, LibraryKind, Probe, Settings, Survey, engines_without_gpu};
use trainer_executor::{Backend, Gpus, Hardware, PlanKey, Plans};
use trainer_graph::{Plan, Precision};
use trainer_kernel_checks::report::{Count, Profile, Totals};
use trainer_setup::memory::Ranks;
use trainer_setup::preflight::Run;
use trainer_setup::{Compute, Device, Resolved, hardware, preflight};

use crate::args::GpuPlanArgs;

const ROUNDS: usize = 4;

#[derive(Serialize)]
struct Counted {
    #[serde(flatten)]
    count: Count,
    rank: RankPlan,
}

/// For a whole step, and the rank that needs most.
#[derive(Serialize)]
struct RankPlan {
    memory_bytes: usize,
    recomputes: bool,
    is_sharded: bool,
    /// On average over the ranks.
    bytes_sent: usize,
}

/// A subtree's holder sends all of it but its own share of the columns. A finished share then goes to every
/// other rank, or in a sharded run to its owner, whose weights are scattered and gathered in turn.
fn bytes_sent(run: &Run, ranks: usize) -> usize {
    let (leaves, whole) = (run.run_spec.leaves, run.layout.grad_len() * size_of::<f32>());
    let count =
        |edges: &[usize]| edges.windows(2).map(|it| subtrees(it[0]..it[1]).count()).sum::<usize>();
    let in_all = if run.memory.is_sharded {
        let rounds = Vec::from_iter((0..leaves).step_by(ranks).chain([leaves]));
        let weights = run.layout.weights(0..run.layout.parameters().len());
        let weights: usize = weights.map(|it| it.bytes()).sum();
        (leaves + count(&rounds)) * whole + (1 + ranks) * weights
    } else {
        (count(&Work { leaves, ..Work::default() }.edges(ranks)) + ranks) * whole
    };
    in_all / ranks * (ranks - 1) / ranks
}

pub fn main(args: &GpuPlanArgs) -> Result<u8, ConfigError> {
    let (source, config) = Source::load(&args.config, &args.set)?;
    let hardware = match args.time {
        true => {
            let alone = Compute {
                ranks: 1,
                threads: None,
                device: Device::Cuda,
                tasks: Default::default(),
            };
            hardware::choose(&alone, &config, true)?
        }
        false => Hardware::Cuda(an_h100(config.train.precision).into()),
    };
    let resolved = Resolved::new(source, config, &args.plugins, &Arc::default())?;
    let (run, batch) = preflight::check_with_batch(
        &resolved,
        &mut Default::default(),
        1,
        (hardware, Ranks { here: 1, in_all: args.ranks }),
    )?;
    let (run_spec, refuse) = (&run.run_spec, |fault| resolved.refuse_network(&fault));
    let gpus = run_spec.hardware.gpus().expect("a GPU was asked for");
    let plans = Plans::open(&resolved.library, &run_spec.network, run_spec.limits);
    let plan_key = PlanKey::training(&batch, &[], &[]);
    let plan = &plans.and_then(|mut it| it.get(&plan_key)).map_err(refuse)?.plan;

    if let Some(device) = &args.cudnn {
        return Ok(show_engines(plan, resolved.config.train.precision, device, &run_spec.limits)
            .map_or_else(
                |error| {
                    print_error(format_args!("error: {}: {error}", device.display()));
                    FAULT
                },
                |()| 0,
            ));
    }
    if !args.time {
        let shard = run_spec.is_sharded().then(|| run.layout.largest_shard(args.ranks));
        let estimate =
            gpus.estimate((shard.as_ref().unwrap_or(&run.layout), &run_spec.optimizer, plan));
        let count =
            Count::new(&estimate.map_err(|why| resolved.source.refuse("model", why))?, batch.size);
        let rank = RankPlan {
            memory_bytes: run.memory.total(1),
            recomputes: run.memory.recomputes,
            is_sharded: run.memory.is_sharded,
            bytes_sent: bytes_sent(&run, args.ranks),
        };
        if args.json {
            print_json(&Counted { count, rank })
        } else {
            show_count(&count);
            let [all, sent] = [rank.memory_bytes, rank.bytes_sent].map(gigabytes);
            print_line(format_args!(
                "A rank plans for {all} GB ({}), and sends {sent} GB a step",
                run.memory
            ));
        }
        return Ok(0);
    }
    let state = trainer_setup::starting_state(&resolved, &run)?;
    let timed = Cuda::open(run.layout.clone(), run_spec, &(gpus.clone(), 0)).and_then(|mut gpu| {
        state.load_into(&mut gpu)?;
        let timed = gpu.time_launches(plan, &batch, ROUNDS);
        // Freeing the memory of a GPU that hangs would hang too.
        std::mem::forget(gpu);
        timed
    });
    match timed.map(Profile::new) {
        Ok(profile) if args.json => print_json(&profile),
        Ok(profile) => show_profile(&profile),
        Err(error) => {
            print_error(format_args!("error: {}", printable(&error.message)));
            return Ok(FAULT);
        }
    }
    Ok(0)
}

fn show_engines(
    plan: &Plan,
    precision: Precision,
    device: &Path,
    limits: &Limits,
) -> Result<(), Error> {
    let json = std::fs::read_to_string(device).map_err(|error| Error::new(error.to_string()))?;
    // Probed in this process, which leaves it loaded without a driver.
    let survey = Survey::take(limits, Probe::run);
    let cudnn = survey.finding(LibraryKind::Cudnn);
    ensure!(cudnn.usable().is_some(), "cuDNN: {cudnn}");
    let engines = BTreeMap::from_iter(engines_without_gpu(plan, precision, &json)?);
    print_json(&engines);
    Ok(())
}

/// The GPU whose peaks the floor is taken at.
fn an_h100(precision: Precision) -> Gpus {
    let gpu =
        Gpu { name: "an H100".into(), architecture: 90, memory: 85_017_493_504, uuid: [0; 16] };
    let settings = Settings { precision, ..Settings::default() };
    Gpus { gpu, count: 1, settings, libraries: Default::default(), driver: Default::default() }
}

fn gigabytes(bytes: usize) -> String {
    format!("{:.2}", bytes as f64 / 1e9)
}

fn show_count(count: &Count) {
    let row = |name: &str, it: &Totals| {
        let [read, written] = [it.bytes_read, it.bytes_written].map(gigabytes);
        let (flops, floor) =
            (format!("{:.2}", it.flops as f64 / 1e12), format!("{:.2}", it.floor_ms));
        [name.to_owned(), it.launches.to_string(), read, written, flops, floor]
    };
    let mut kernels: Vec<_> = count.kernels.iter().collect();
    kernels.sort_by(|a, b| b.1.floor_ms.total_cmp(&a.1.floor_ms));
    let heading = ["Kernel", "Launches", "GB read", "GB written", "TFLOP", "Floor, ms"];
    let rows = kernels.into_iter().map(|(name, totals)| row(name, totals));
    print_line(format_args!("One micro-batch of {}, and the update", count.micro_batch));
    print_table(
        "",
        [heading.map(str::to_owned)].into_iter().chain(rows).chain([row("All", &count.totals)]),
    );

    let it = count.memory;
    let [all, weights, optimizer, gradients, activations, workspaces] =
        [count.memory_bytes, it.weights, it.optimizer, it.gradients, it.activations, it.workspaces]
            .map(gigabytes);
    print_line(format_args!(
        "Memory, GB: {all} (weights {weights}, optimizer {optimizer}, gradients {gradients}, \
         activations {activations}, workspaces {workspaces})"
    ));
}

fn show_profile(profile: &Profile) {
    let rows = profile.costliest.iter().map(|it| {
        let [ms, over] = [it.ms, it.over_floor].map(|number| format!("{number:.2}"));
        let flops = format!("{:.1}", it.flops as f64 / 1e9);
        [ms, over, gigabytes(it.bytes), flops, it.kernel.clone(), it.operation.clone()]
    });
    let heading = ["ms", "Over floor", "GB", "GFLOP", "Kernel", "Operation"].map(str::to_owned);
    print_table("", [heading].into_iter().chain(rows));
    print_line(format_args!("All launches, one at a time: {:.1} ms", profile.total_ms));
}
