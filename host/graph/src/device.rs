//! The boundary between the training loop and the hardware.

use std::ops::Range;
use std::sync::Arc;

use trainer_core::{Batch, Key, LossValue, Result, Tensor, ensure};

use crate::{Buffer, Layout, Plan};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepResult {
    /// The gradient's norm before clipping.
    pub gradient_norm: f64,
    /// False if the gradient, a total or a buffer's statistic is not finite. Then nothing changed.
    pub applied: bool,
}

/// Memory that all the ranks of a machine may share.
pub type FrozenBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Shows its argument the whole state, in consecutive parts of its [`StateLayout`](crate::StateLayout).
/// Any thread may call it.
pub type StateReader = Box<dyn FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> + Send>;

/// The length check that every device makes.
pub fn check_len(what: &str, floats: &[f32], wanted: usize) -> Result<()> {
    ensure!(floats.len() == wanted, "expected {wanted} floats of {what}, found {}", floats.len());
    Ok(())
}

/// Holds a model's state and runs plans on it.
///
/// On an asynchronous device a call may only enqueue its work; those that return data wait.
pub trait Device {
    /// The [`Layout::grad_len`](crate::Layout::grad_len) floats that add up over micro-batches.
    type GradBuffer: ?Sized;

    /// Uploads the inputs that the plan reads, and runs the model and a loss in graph form.
    fn forward(&mut self, plan: &Plan, batch: &Batch, key: Key) -> Result<()>;

    /// One of the outputs that the plan was asked to fetch; between `forward` and `backward`.
    fn fetch(&mut self, plan: &Plan, name: &str) -> Result<Tensor>;

    /// The totals of a loss in graph form, in the order of their names in the layout; after
    /// `forward`.
    fn totals(&mut self, plan: &Plan, into: &mut [f32]) -> Result<()>;

    /// Overwrites all of `grads` with this micro-batch's share. A loss in sandbox form gives its
    /// totals and gradients in `sandbox`; a gradient that it leaves out is zero.
    fn backward(
        &mut self,
        plan: &Plan,
        sandbox: Option<&LossValue>,
        grads: &mut Self::GradBuffer,
    ) -> Result<()>;

    /// `into += from`.
    fn add(&mut self, into: &mut Self::GradBuffer, from: &Self::GradBuffer) -> Result<()>;

    /// The share of a micro-batch without samples.
    fn clear(&mut self, grads: &mut Self::GradBuffer) -> Result<()>;

    /// Commits a step whole or not at all, and copies its totals out of `grads`. `rates` has a
    /// learning rate for each parameter group, and then one minus each moving average's decay.
    fn update(
        &mut self,
        grads: &Self::GradBuffer,
        rates: &[f64],
        totals: &mut [f32],
    ) -> Result<StepResult>;

    /// Replaces the variables that passes read. Master weights and moments stay.
    fn set_variables(&mut self, variables: &[f32]) -> Result<()>;

    /// Gives it the frozen tensors that lie apart, for good.
    fn set_frozen(&mut self, frozen: FrozenBytes) -> Result<()>;

    /// Passes may run while it lives. Any change to the state fails until it has gone.
    fn state_reader(&mut self) -> Result<StateReader>;

    /// Lets `write` fill in the whole state, in consecutive parts.
    fn write_state(&mut self, write: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()>;
}

/// A device's part in a sharded step: the backward pass and the update in pieces, between which floats
/// go to and from an all-reduce's buffer.
///
/// It keeps the partial sums of its own parameters' gradients, which a [`Buffer`] names as
/// [`Place::GradBuffer`](crate::Place::GradBuffer). The update reads the first of them.
pub trait ShardDevice: Device {
    /// Makes room for the state of a [shard](Layout::shard), and for so many floats of partial sums. The
    /// state that it had is lost.
    fn take_shard(&mut self, shard: Arc<Layout>, sums: usize) -> Result<()>;

    /// As [`backward`](Device::backward), up to the end of the plan's `nth` bucket. They go in order.
    fn backward_bucket(
        &mut self,
        plan: &Plan,
        sandbox: Option<&LossValue>,
        nth: usize,
    ) -> Result<()>;

    /// To the start of `into`.
    fn copy_out(&mut self, from: Buffer, into: &mut Self::GradBuffer) -> Result<()>;

    /// From the start of `from`, to the partial sums or the weights.
    fn copy_in(&mut self, into: Buffer, from: &Self::GradBuffer) -> Result<()>;

    /// Likewise, and adds to the partial sums.
    fn add_in(&mut self, into: Buffer, from: &Self::GradBuffer) -> Result<()>;

    /// `into += from`, among the partial sums.
    fn add_sums(&mut self, into: Buffer, from: Buffer) -> Result<()>;

    /// From the host, to the start of `into`.
    fn upload(&mut self, into: &mut Self::GradBuffer, values: &[f32]) -> Result<()>;

    fn download(&mut self, from: &Self::GradBuffer, floats: Range<usize>) -> Result<Vec<f32>>;

    /// For each of its parameters, the sum of the gradient's squares.
    fn measure(&mut self) -> Result<Vec<f64>>;

    /// As [`update`](Device::update), for its parameters alone. `squares` is the sum, from left to right,
    /// of what all ranks have measured.
    fn step_parameters(
        &mut self,
        squares: f64,
        rates: &[f64],
        totals: &mut [f32],
    ) -> Result<StepResult>;

    /// The rest of an update that was applied with these `rates`, once every weight has arrived.
    fn step_buffers(&mut self, rates: &[f64]) -> Result<()>;
}

/// A copy of every variable that passes read, at the place that the layout gives it.
pub fn read_variables(device: &mut (impl Device + ?Sized), layout: &Layout) -> Result<Vec<f32>> {
    let (mut variables, count) = (Vec::new(), layout.variables_len());
    device.state_reader()?(&mut |part| {
        let floats = part.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        variables.extend(floats.take(count - variables.len()));
        Ok(())
    })?;
    Ok(variables)
}
