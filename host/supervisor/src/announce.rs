//! The lines that open and close a run.

use std::path::Path;

use bytesize::ByteSize;
use trainer_base::text::{counted, printable};
use trainer_checkpoint::{Status, Summary};
use trainer_control::Schedule;
use trainer_core::graph::VariableKind;
use trainer_executor::Hardware;
use trainer_graph::{MovingAverageSpec, Role, below};
use trainer_setup::Compute;
use trainer_setup::preflight::Run;
use trainer_telemetry::event::Started;

/// Returns what it printed, for the `started` event.
pub fn start(run: &Run, compute: &Compute, nodes: usize) -> Started {
    let (Schedule { batching, eval_length, .. }, train_length) =
        (&run.schedule, run.run_spec.network.data.length);
    let slots = run.layout.slots().iter().filter(|it| it.variable.kind == VariableKind::Parameter);
    let parameters: usize = slots.clone().map(|it| it.buffer.count).sum();
    let frozen: usize = slots.filter(|it| it.role == Role::Frozen).map(|it| it.buffer.count).sum();
    let frozen = if frozen > 0 { format!(", {frozen} of them frozen") } else { String::new() };
    let size = ByteSize(run.layout.model_bytes() as u64);
    tracing::info!(
        "{parameters} parameters ({size}){frozen}; {train_length} samples to train on, {eval_length} to evaluate"
    );
    for MovingAverageSpec { of, copy } in &run.run_spec.network.layout.moving_averages {
        let mut added = run.layout.slots().iter().filter(|it| it.is_added);
        let is_added = added.any(|it| below(&it.variable.name, copy).is_some());
        let of = if of.is_empty() { "the model".into() } else { format!("`{of}`") };
        let note = if is_added { "; it is no part of the model, and is only saved" } else { "" };
        tracing::info!("{}", printable(&format!("`{copy}` is a moving average of {of}{note}")));
    }
    if let Some([mean, std]) = run.run_spec.network.target_scale() {
        tracing::info!(
            "the label is scaled for the model and the loss: it is the output × {} + {}",
            std as f32,
            mean as f32
        );
    }
    let hardware = &run.run_spec.hardware;
    let first_batch = train_length.min(batching.batch as u64) as usize;
    let leaves = first_batch.div_ceil(batching.micro_batch);
    tracing::info!(
        "global batch {} in {} of up to {}; {}, {}{}{}",
        batching.batch,
        counted(batching.leaves(), "micro-batch", "micro-batches"),
        batching.micro_batch,
        printable(&run.run_spec.device_kind()),
        counted(compute.ranks, "rank", "ranks"),
        match hardware {
            Hardware::Cpu => format!(" of {}", counted(compute.threads(), "thread", "threads")),
            Hardware::Cuda(gpus) => format!(" in {}", gpus.settings.precision),
        },
        if nodes > 1 { format!(" on this one of {nodes} machines") } else { String::new() },
    );
    let libraries = hardware.gpus().map(|_| hardware.versions());
    if let Some(versions) = &libraries {
        let each = versions.iter().map(|(name, version)| format!("{name} {version}"));
        tracing::info!("with {}", Vec::from_iter(each).join(", "));
    }
    let planned = run.memory.total(1) as u64;
    tracing::info!("memory planned per rank: {} ({})", ByteSize(planned), run.memory);
    if compute.ranks * nodes > leaves {
        let idle = counted(compute.ranks * nodes - leaves, "rank", "ranks");
        tracing::warn!("{idle} will be idle; a smaller train.micro_batch gives every rank work");
    }
    Started {
        parameters: parameters as u64,
        ranks: compute.ranks * nodes,
        device: run.run_spec.device_kind(),
        driver: hardware.gpus().map(|gpus| gpus.driver.clone()),
        libraries,
        memory_planned: planned,
        ..Started::default()
    }
}

pub fn end(summary: &Summary, folder: &Path) {
    let Summary { steps, skipped_samples, skipped_steps, .. } = summary;
    let steps = counted(*steps as usize, "step", "steps");
    let Some(hash) = &summary.weights_sha256 else {
        return tracing::info!(
            "stopped after {steps}, with a checkpoint; the same command resumes"
        );
    };
    let speed = summary.samples_per_second.map(|speed| format!(" at {speed:.0} samples/s"));
    let folder = printable(&folder.to_string_lossy());
    tracing::info!("finished {steps}{}; the run is in {folder}", speed.unwrap_or_default());
    if !skipped_samples.is_empty() || !skipped_steps.is_empty() {
        let samples = counted(skipped_samples.len(), "sample", "samples");
        let steps = counted(skipped_steps.len(), "step", "steps");
        tracing::warn!("{samples} and {steps} skipped; summary.json lists them");
    }
    tracing::info!("weights_sha256 {}", printable(hash));
}

pub fn end_of_dry_run(summary: &Summary) {
    let outcome = if summary.status == Status::Finished { "passed" } else { "was stopped" };
    tracing::info!("the dry run {outcome}, and has written nothing");
}
