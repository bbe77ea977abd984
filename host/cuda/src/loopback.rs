//! NCCL's calls on a communicator of one rank, which is all that a single GPU can show of them.

use trainer_base::Fault;
use trainer_base::watch::Cancel;
use trainer_core::{Error, Result, ensure};

use crate::communicator::{Communicator, GroupOptions, Transfer, on_device};
use crate::driver::Event;
use crate::{Cuda, GradBuffer};

/// Sends known numbers to itself, gathers and sums them, and expects them unchanged.
pub fn loop_back(device: &mut Cuda) -> Result<()> {
    let values: Vec<_> = (0..device.grad_len()).map(|at| at as f32).collect();
    let (mut sent, mut received) = (device.new_grad_buffer()?, device.new_grad_buffer()?);
    device.write_grads(&mut sent, &values)?;
    device.write_grads(&mut received, &vec![0.0; values.len()])?;
    device.synchronize()?;
    pass(device, &sent, &received).map_err(|fault| Error::new(&fault.message))?;
    ensure!(device.read_grads(&received)? == values, "different numbers came back");
    Ok(())
}

fn pass(device: &Cuda, sent: &GradBuffer, received: &GradBuffer) -> std::result::Result<(), Fault> {
    let (limits, floats) = (device.settings.limits, device.grad_len());
    let options = GroupOptions {
        rank: 0,
        ranks: 1,
        chunk: None,
        patience: limits.stall,
        cancel: Cancel::default(),
    };
    let nccl = Communicator::join(|_| Ok(()), options, limits)?;
    nccl.exchange(&[
        Transfer::Send { from: sent.at(0), floats, peer: 0 },
        Transfer::Receive { to: received.at(0), floats, peer: 0 },
    ])?;
    nccl.all_gather(received.at(0), floats)?;
    nccl.all_reduce(received.at(0), floats)?;
    let done = Event::new().map_err(on_device)?;
    nccl.stream.record(&done).map_err(on_device)?;
    nccl.wait_for(&done)
}
