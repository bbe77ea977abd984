//! What the driver adds to the coordinator's notices: a sample's name, a lost rank's last state, and
//! the call to replay.

use std::time::Duration;

use trainer_base::text::{nearest, printable};
use trainer_base::{Fault, FaultKind, lock};
use trainer_control::Notice;
use trainer_core::Evaluation;
use trainer_executor::Call;

use super::Driver;

/// How long a report waits for the name of its sample.
const NAMING: Duration = Duration::from_secs(1);

impl Driver<'_> {
    pub(super) fn record(&mut self, notice: Notice) {
        use FaultKind::{RankExit, RankSilent, RankStall, Startup};
        let recorder = self.context.recorder;
        let Notice::Fault { mut fault, failed_work, ends_run } = notice else {
            if let Notice::Evaluated { evaluation, .. } = &notice {
                self.check_metrics(evaluation);
            }
            return recorder.record(notice);
        };
        let mut loads = Vec::new();
        if let Some(rank) =
            fault.rank.filter(|_| matches!(fault.kind, RankExit | RankSilent | RankStall | Startup))
        {
            let held = lock(&recorder.job_status).samples_held_by(rank);
            held.iter().for_each(|&id| _ = self.context.sample_names.name(id, NAMING));
            let phase = lock(&recorder.job_status).phase_of(rank);
            fault.message.extend(phase.map(|phase| format!("; it was {phase}")));
            fault.notes.splice(..0, lock(&recorder.job_status).last_seen(rank));
            let (sent_orders, key) = (self.sent_orders.get(&rank), self.context.run.run_spec.key);
            loads.extend(held.into_iter().filter_map(|id| sent_orders?.load_with(key, id)));
        }
        let call = if loads.is_empty() {
            // A replay is on the CPU, and could not show how a GPU differs from it.
            failed_work.filter(|_| fault.kind != FaultKind::Mismatch).map(Call::Work)
        } else {
            Some(Call::Lost { loads, failed_work })
        };
        fault.call = fault.call.take().or_else(|| call?.encode());
        let fault = recorder.fault(fault, ends_run);
        self.fatal = self.fatal.take().or(ends_run.then_some(fault));
    }

    pub(super) fn name_sample_of(&self, fault: &mut Fault) {
        let asked = || self.context.sample_names.name(fault.set.zip(fault.index)?, NAMING);
        fault.sample = fault.sample.clone().or_else(asked);
    }

    fn check_metrics(&mut self, evaluation: &Evaluation) {
        let known = || evaluation.figures.iter().map(|figure| figure.name.as_str());
        for metric in
            self.unchecked_metrics.drain(..).filter(|metric| known().all(|name| name != metric))
        {
            let advice = nearest(&metric, known()).map(|near| format!("; did you mean `{near}`?"));
            let message = format!(
                "checkpoint.best: there is no metric `{metric}`{}",
                advice.unwrap_or_default()
            );
            tracing::warn!("{}", printable(&message));
        }
    }
}
