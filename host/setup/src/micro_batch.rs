//! The default micro-batch on a GPU: the usual one, halved until a step fits that model of GPU.

use bytesize::ByteSize;
use trainer_base::limits::Size;
use trainer_base::{ConfigError, Limits};
use trainer_control::Batching;
use trainer_core::{Batch, Description, MAX_ELEMENTS, Mode};
use trainer_cuda::DeviceMemory;
use trainer_executor::{Gpus, PlanKey, Plans};

use crate::resolve::Resolved;

/// `full` is a micro-batch of the usual size, or the whole set if that is smaller.
pub fn fit(
    resolved: &Resolved,
    gpus: &Gpus,
    data: &Description,
    full: &Batch,
) -> Result<Batching, ConfigError> {
    let (mut batching, room) = (resolved.config.train.batching(), gpus.gpu.usable_memory());
    loop {
        let fields = full.rows(0..full.size.min(batching.micro_batch));
        let is_smallest = batching.micro_batch == 1;
        match memory(resolved, gpus, data, &fields) {
            Ok(memory) if memory.total(gradient_copies(batching)) <= room => return Ok(batching),
            Ok(memory) if is_smallest => return Err(too_large(resolved, gpus, memory, batching)),
            Err(why) if is_smallest || !has_too_many_elements(&why) => return Ok(batching),
            _ => batching.micro_batch = batching.micro_batch.div_ceil(2),
        }
    }
}

/// Any failure here recurs in the checks that follow, which report it.
fn memory(
    resolved: &Resolved,
    gpus: &Gpus,
    data: &Description,
    fields: &Batch,
) -> Result<DeviceMemory, String> {
    let limits = Limits { plan_memory: Some(Size(u64::MAX)), ..resolved.config.limits };
    let network = resolved.network(data.clone(), fields.types());
    let plans = Plans::open(&resolved.library, &network, limits);
    let mut plans = plans.map_err(|fault| fault.message.clone())?;
    let program = plans.get(&PlanKey::whole(Mode::Train, fields));
    let program = program.map_err(|fault| fault.message.clone())?;
    let step = (&**plans.layout(), &resolved.config.optimizer.spec(), &program.plan);
    gpus.estimate(step).map(|estimate| estimate.memory).map_err(|error| error.message)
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
    let advice =
        "A smaller train.batch keeps fewer gradients. To try anyway, set train.micro_batch.";
    resolved.source.refuse("model", why).with_lines([advice.to_owned()])
}
