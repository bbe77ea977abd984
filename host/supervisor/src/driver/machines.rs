//! The driver's part in a job on several machines: machines that join and leave, and whether enough
//! are there.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use trainer_base::text::{counted, printable};
use trainer_base::watch::stop_signal;
use trainer_base::{Fault, FaultKind, lock};
use trainer_telemetry::Event;

use super::Driver;
use crate::cluster::{Incoming, NodeEvent};
use crate::job_status::ThreadStatuses;
use crate::local_ranks::LocalRanks;

const PULSE_INTERVAL: Duration = Duration::from_millis(100);
/// A wait for machines is reported after this long, and then at doubling intervals.
const FIRST_REMINDER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Quorum {
    /// Enough machines have come for the first step.
    has_begun: bool,
    /// Since when there are too few, and how much of the wait had passed when that was last said.
    shortage: Option<(Duration, Duration)>,
    /// Each rank's latest count of progress, whether any has moved, and when that was last passed on.
    progress: HashMap<usize, u64>,
    has_moved: bool,
    pulsed: Duration,
}

impl Quorum {
    pub fn note_progress(&mut self, rank: usize, progress: u64) {
        self.has_moved |= self.progress.insert(rank, progress) != Some(progress);
    }
}

impl Driver<'_> {
    pub(super) fn on_node_event(&mut self, incoming: Incoming) -> io::Result<()> {
        let (now, recorder) = (self.clock.read(), self.context.recorder);
        let all = self.cluster.as_mut().map(|cluster| cluster.on_delivery(now, incoming));
        for event in all.into_iter().flatten() {
            match event {
                NodeEvent::Joined { node, host, ranks } => {
                    let (first, last) = (ranks.start, ranks.end - 1);
                    let numbers = if first == last {
                        format!("rank {first}")
                    } else {
                        format!("ranks {first} to {last}")
                    };
                    tracing::info!("machine {node} ({}) joins with {numbers}", printable(&host));
                    recorder.emit(Event::NodeJoined { node, host, ranks: ranks.clone().collect() });
                    let LocalRanks { frozen, stored_types, .. } = &self.local;
                    self.cluster
                        .iter()
                        .try_for_each(|it| it.send_frozen(node, frozen, stored_types))?;
                    self.coordinator.add_ranks(now, ranks);
                    self.count_machines();
                }
                NodeEvent::Lost { ranks, fault } if ranks.is_empty() => {
                    _ = recorder.fault(fault, false)
                }
                NodeEvent::Lost { ranks, fault } => {
                    let remedy = self.count_machines();
                    self.coordinator.remove_ranks(now, ranks, fault, remedy);
                }
                NodeEvent::Started { node, rank, pid } => {
                    self.note_start(rank, pid, ThreadStatuses::Told(Vec::new()), Some(node));
                }
                NodeEvent::Said { rank, delivery } => self.on_delivery(rank, delivery),
                NodeEvent::ThreadStatuses { rank, thread_snapshots } => {
                    lock(&recorder.job_status).set_threads(rank, thread_snapshots)
                }
                NodeEvent::Copying { ranks, piece } => {
                    self.coordinator.excuse(now, ranks);
                    self.quorum.has_moved = true;
                    if let Some(piece) = piece
                        && let Some(copy) = self.local.copies.get(&piece.id)
                    {
                        piece.write_into(copy)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Holds the run while there are too few machines. Says what it does, as a sentence.
    pub(super) fn count_machines(&mut self) -> String {
        let Some(cluster) = &self.cluster else { return String::new() };
        let (launch, present, now) = (&cluster.launch, cluster.present(), self.clock.read());
        let needed =
            if self.quorum.has_begun { launch.min_nodes.unwrap_or(1) } else { launch.nodes };
        self.coordinator.hold(present < needed);
        if present >= needed {
            (self.quorum.has_begun, self.quorum.shortage) = (true, None);
            let machines = counted(present, "machine", "machines");
            return format!("The run continues with {machines}, and this one may rejoin.");
        }
        self.quorum.shortage.get_or_insert((now, Duration::ZERO));
        let timeout = self.context.run.run_spec.limits.startup;
        format!(
            "The run needs {needed} machines, and waits for them for {timeout} (limits.startup)."
        )
    }

    pub(super) fn watch_machines(&mut self) {
        let Some(cluster) = &self.cluster else { return };
        let (now, quorum) = (self.clock.read(), &mut self.quorum);
        cluster.quiet_ranks(now).for_each(|ranks| self.coordinator.excuse(now, ranks));
        if now - quorum.pulsed >= PULSE_INTERVAL {
            quorum.pulsed = now;
            if stop_signal().is_some() {
                cluster.announce_stop();
            }
            if std::mem::take(&mut quorum.has_moved) {
                cluster.relay_pulse();
                _ = self.local.relay_pulse();
            }
        }

        let Some((since, reminded)) = &mut quorum.shortage else { return };
        let (waited, timeout) = (now - *since, self.context.run.run_spec.limits.startup);
        let node_states = || {
            cluster
                .node_states()
                .iter()
                .map(|line| format!("\n  {}", printable(line)))
                .collect::<String>()
        };
        if waited <= timeout.0 {
            if waited > (2 * *reminded).max(FIRST_REMINDER) {
                *reminded = waited;
                tracing::info!("waiting for machines{}", node_states());
            }
        } else if cluster.launch.min_nodes.is_some_and(|least| cluster.present() >= least) {
            tracing::warn!(
                "after {timeout} (limits.startup), the run starts with the machines that it has{}",
                node_states()
            );
            quorum.has_begun = true;
            self.count_machines();
        } else {
            let (kind, what) = match quorum.has_begun {
                true => {
                    (FaultKind::NodeLost, "there have been fewer machines than --min-nodes for")
                }
                false => (FaultKind::Startup, "machines have not joined within"),
            };
            let mut fault = Fault::new(kind, format_args!("{what} {timeout} (limits.startup)"));
            (fault.notes, quorum.shortage) = (cluster.node_states(), None);
            self.coordinator.abort(fault);
        }
    }
}
