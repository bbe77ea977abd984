//! The lines that open and close a run.

use std::path::Path;

use bytesize::ByteSize;
use trainer_base::text::printable;
use trainer_control::Schedule;
use trainer_core::graph::VariableKind;
use trainer_store::Summary;

use super::preflight::Run;
use crate::backend::Hardware;
use crate::cli::Train;

pub fn start(run: &Run, args: &Train, nodes: usize) {
    let (Schedule { batching, eval_length, .. }, train_length) =
        (&run.schedule, run.blueprint.network.data.length);
    let slots = run.layout.slots().iter();
    let parameters: usize =
        slots.filter(|s| s.variable.kind == VariableKind::Parameter).map(|s| s.range().len()).sum();
    let size = ByteSize((run.layout.state_len() * size_of::<f32>()) as u64);
    tracing::info!(
        "{parameters} parameters ({size}); {train_length} samples to train on, {eval_length} to evaluate"
    );
    let hardware = &run.blueprint.hardware;
    let first_batch = train_length.min(batching.batch as u64) as usize;
    let leaves = first_batch.div_ceil(batching.micro_batch);
    tracing::info!(
        "global batch {} in {} of up to {}; {}, {}{}{}",
        batching.batch,
        counted(batching.leaves(), "micro-batch", "micro-batches"),
        batching.micro_batch,
        printable(&hardware.kind()),
        counted(args.ranks, "rank", "ranks"),
        match hardware {
            Hardware::Cpu => format!(" of {}", counted(args.threads(), "thread", "threads")),
            Hardware::Cuda(gpus) => format!(" in {}", gpus.precision),
        },
        if nodes > 1 { format!(" on this one of {nodes} machines") } else { String::new() },
    );
    if args.ranks * nodes > leaves {
        let idle = counted(args.ranks * nodes - leaves, "rank", "ranks");
        tracing::warn!("{idle} will be idle; a smaller train.micro_batch gives every rank work");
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
        tracing::warn!("{samples} set aside and {steps} skipped; summary.json lists them");
    }
    tracing::info!("weights_sha256 {}", printable(hash));
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
