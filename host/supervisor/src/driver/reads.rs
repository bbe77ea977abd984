//! The driver's part in the run's identity, and the initial weights that a probe needs.

use std::io;

use trainer_base::{Fault, FaultKind};
use trainer_control::{Command, INITIAL_WEIGHTS, Task};
use trainer_sandbox::{Conflict, FileDigests};
use trainer_setup::first_weights;

use super::{Context, Driver};

impl Driver<'_> {
    /// Ranks notice most changes themselves. These are the files that two machines have different
    /// copies of, or that changed just between two ranks' first reads.
    pub(super) fn on_read(
        &mut self,
        rank: Option<usize>,
        step: Option<u64>,
        files: Vec<FileDigests>,
    ) {
        let Context { resolved, checkpoint_writer, .. } = self.context;
        if let (Err(Conflict(file)), None) =
            (checkpoint_writer.digest_log.add_read(step, files), &self.fatal)
        {
            let file = resolved.places().describe(&file);
            let message = format!("{file}, differs from what another rank read from it");
            let mut fault = Fault::new(FaultKind::Mismatch, message).at_step(step);
            fault.rank = rank;
            self.coordinator.abort_and_roll_back(
                fault.noting("Give every machine the same file, and the run can continue."),
            );
        }
    }

    pub(super) fn add_own_reads(&mut self) {
        self.on_read(None, None, self.context.run.digests.take_unsent());
    }

    pub(super) fn prepare_for(&mut self, command: &Command) -> io::Result<()> {
        let (Context { resolved, run, checkpoint_writer, .. }, Command::Order(order)) =
            (self.context, command)
        else {
            return Ok(());
        };
        match order.task {
            Task::Probe { .. } if !self.local.copies.contains_key(&INITIAL_WEIGHTS) => {
                let state = first_weights(resolved, run).map_err(io::Error::other)?;
                self.local.copies.insert(INITIAL_WEIGHTS, state.copy);
            }
            // No order of an epoch is sent before all those of the last are done.
            Task::Train { .. } | Task::Score { .. } | Task::Read { .. }
                if self.digested_epoch.is_some_and(|epoch| epoch != order.work.epoch) =>
            {
                self.digested_epoch = Some(order.work.epoch);
                checkpoint_writer.digest_log.add_rescan(self.coordinator.committed_steps() + 1);
                self.local.note_rescan();
            }
            _ => {}
        }
        Ok(())
    }
}
