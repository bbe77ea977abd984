//! The default micro-batch on a GPU: the usual one, halved until a step fits that model of GPU.

use std::iter::successors;

use bytesize::ByteSize;
use trainer_base::limits::Size;
use trainer_base::{ConfigError, Limits};
use trainer_config::Switch;
use trainer_control::Batching;
use trainer_core::{Batch, Description, MAX_ELEMENTS, Named, TensorType};
use trainer_cuda::{Cost, DeviceMemory, Estimate};
use trainer_executor::{Gpus, PlanKey, RunSpec};
use trainer_sandbox::FieldsAttributes;

use crate::memory::Ranks;
use crate::plans::open_plans;
use crate::resolve::Resolved;

/// About what a kernel takes to start and drain within a CUDA graph. It is assumed, not measured.
const LAUNCH_MS: f64 = 0.002;
const MUCH_FASTER: f64 = 1.25;

/// `full` is a micro-batch of the usual size, or the whole set if that is smaller.
pub(crate) fn fit(
    resolved: &Resolved,
    (gpus, ranks): (&Gpus, Ranks),
    data: (&Description, &FieldsAttributes),
    full: &Batch,
) -> Result<Batching, ConfigError> {
    let (mut batching, room) = (resolved.config.train.batching(), gpus.gpu.usable_memory());
    loop {
        let fields = full.rows(0..full.size.min(batching.micro_batch));
        let is_smallest = batching.micro_batch == 1;
        // Recomputing is a last resort, since the micro-batch, and so the result, may not depend on
        // it.
        let recomputes =
            is_smallest && !matches!(resolved.config.train.recompute, Switch::Set(false));
        match estimate(resolved, gpus, (data, fields.types()), recomputes).map(|it| it.memory) {
            Ok(memory) if memory.total(gradient_copies(batching)) <= room => return Ok(batching),
            // So is sharding.
            Ok(_) if is_smallest && ranks.may_shard(resolved.config.train.shard) => {
                return Ok(batching);
            }
            Ok(memory) if is_smallest => return Err(too_large(resolved, gpus, memory, batching)),
            Err(why) if is_smallest || !has_too_many_elements(&why) => return Ok(batching),
            _ => batching.micro_batch = batching.micro_batch.div_ceil(2),
        }
    }
}

/// Says what to paste, where fewer and larger micro-batches would be much faster. The default
/// cannot take them, since the result would then depend on the ranks.
pub fn suggest_larger(resolved: &Resolved, run_spec: &RunSpec, ranks: usize) {
    let (train, network) = (&resolved.config.train, &run_spec.network);
    let Some(gpus) =
        run_spec.hardware.gpus().filter(|_| train.is_micro_batch_open() && !run_spec.is_sharded())
    else {
        return;
    };
    let usual = train.batching();
    let step_ms = |micro_batch: usize| {
        let (batching, mut inputs) =
            (Batching { micro_batch, ..usual }, network.first_inputs.clone());
        for (_, input) in &mut inputs {
            *input.shape.first_mut().filter(|size| **size == usual.micro_batch)? = micro_batch;
        }
        let Estimate { launches, memory } =
            estimate(resolved, gpus, ((&network.data, &network.model.fields), inputs), false)
                .ok()?;
        let (update, each): (Vec<_>, Vec<_>) =
            launches.iter().partition(|it| it.task == Cost::UPDATE);
        let [update, each] =
            [update, each].map(|all| all.iter().map(|it| it.floor_ms() + LAUNCH_MS).sum::<f64>());
        let fits = memory.total(gradient_copies(batching)) <= gpus.gpu.usable_memory();
        fits.then(|| batching.leaves().div_ceil(ranks) as f64 * each + update)
    };
    let sizes = successors(Some(usual.batch.div_ceil(ranks)), |size| Some(size.div_ceil(2)));
    let mut larger = sizes.take_while(|&size| size > usual.micro_batch);
    if let Some((size, faster)) = larger.find_map(|size| Some((size, step_ms(size)?)))
        && let Some(gain) =
            step_ms(usual.micro_batch).map(|it| it / faster).filter(|&it| it >= MUCH_FASTER)
    {
        tracing::info!(
            "by a count of its launches, a step may be {gain:.1} times as fast with `micro_batch = {size}` \
             under [train]. That is another run: batch norm and rounding follow the micro-batch"
        );
    }
}

/// Any failure here recurs in the checks that follow, which report it.
fn estimate(
    resolved: &Resolved,
    gpus: &Gpus,
    ((data, fields), inputs): ((&Description, &FieldsAttributes), Named<TensorType>),
    recomputes: bool,
) -> Result<Estimate, String> {
    let limits = Limits { plan_memory: Some(Size(u64::MAX)), ..resolved.config.limits };
    let mut network = resolved.network((data.clone(), fields.clone()), inputs.clone(), true);
    network.options.recompute_above = if recomputes { 0 } else { usize::MAX };
    let mut plans =
        open_plans(resolved, &mut network, limits).map_err(|error| error.to_string())?;
    let program = plans.get(&PlanKey { inputs, ..PlanKey::training(&Batch::default(), &[], &[]) });
    let program = program.map_err(|fault| fault.message.clone())?;
    let step = (&**plans.layout(), &resolved.config.optimizer.spec(), &program.plan);
    gpus.estimate(step).map_err(|error| error.message)
}

/// A plugin's error crosses the contract as text alone.
fn has_too_many_elements(why: &str) -> bool {
    why.contains(&format!("more than {MAX_ELEMENTS} elements"))
}

/// One for each level of a single rank's summation tree, and one for what peers send. The actual
/// number of ranks must not count, since the result may not depend on it.
fn gradient_copies(batching: Batching) -> usize {
    2 + batching.leaves().ilog2() as usize
}

fn too_large(
    resolved: &Resolved,
    gpus: &Gpus,
    memory: DeviceMemory,
    batching: Batching,
) -> ConfigError {
    let copies = gradient_copies(batching);
    let [all, room, state, gradients, activations] = [
        memory.total(copies),
        gpus.gpu.usable_memory(),
        memory.weights + memory.optimizer,
        copies * memory.gradients,
        memory.activations + memory.workspaces,
    ]
    .map(|bytes| ByteSize(bytes as u64));
    let why = format!(
        "one sample at a time needs {all} of GPU memory (weights and optimizer {state}, gradients \
         {gradients}, activations and workspaces {activations}), and {} has room for {room}",
        gpus.gpu.name
    );
    let advice = "Several GPUs can share the optimizer and the gradients (train.shard), and a smaller \
        train.batch keeps fewer gradients. To try anyway, set train.micro_batch.";
    resolved.source.refuse("model", why).with_lines([advice.to_owned()])
}
