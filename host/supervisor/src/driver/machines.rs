//! The driver's part in a job on several machines: who comes and goes, and whether enough are there.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use trainer_base::text::{counted, printable};
use trainer_base::watch::{lock, stop_signal};
use trainer_base::{Fault, FaultKind};
use trainer_checkpoint::Record;

use super::Driver;
use crate::cluster::{Heard, News};
use crate::job_status::Desks;

const PULSE_INTERVAL: Duration = Duration::from_millis(100);
/// A wait for machines is told of after this long, and again after each time as long as all before.
const FIRST_REMINDER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Muster {
    /// Enough machines have come for the first step.
    has_begun: bool,
    /// Since when there are too few, and how much of the wait had passed when that was last said.
    shortage: Option<(Duration, Duration)>,
    /// Each rank's latest count of progress, whether any has moved, and when that was last passed on.
    progress: HashMap<usize, u64>,
    has_moved: bool,
    pulsed: Duration,
}

impl Muster {
    pub fn note_progress(&mut self, rank: usize, progress: u64) {
        self.has_moved |= self.progress.insert(rank, progress) != Some(progress);
    }
}

impl Driver<'_> {
    pub(super) fn hear_machine(&mut self, heard: Heard) -> io::Result<()> {
        let (now, recorder) = (self.clock.read(), self.staff.recorder);
        let all = self.cluster.as_mut().map(|cluster| cluster.hear(now, heard));
        for news in all.into_iter().flatten() {
            match news {
                News::Joined { node, host, ranks } => {
                    let (first, last) = (ranks.start, ranks.end - 1);
                    let numbers = if first == last {
                        format!("rank {first}")
                    } else {
                        format!("ranks {first} to {last}")
                    };
                    tracing::info!("machine {node} ({}) joins with {numbers}", printable(&host));
                    let event = Record::event("node_joined").with("node", node).with("host", host);
                    recorder.log(&event.with("ranks", Vec::from_iter(ranks.clone())));
                    self.machine.add_ranks(now, ranks);
                    self.count_machines();
                }
                News::Lost { ranks, fault } if ranks.is_empty() => _ = recorder.fault(fault, false),
                News::Lost { ranks, fault } => {
                    let remedy = self.count_machines();
                    self.machine.remove_ranks(now, ranks, fault, remedy);
                }
                News::Started { node, rank, pid } => {
                    self.note_start(rank, pid, Desks::Told(Vec::new()), Some(node));
                }
                News::Said { rank, delivery } => self.hear(rank, delivery),
                News::Desks { rank, glances } => lock(&recorder.board).tell(rank, glances),
                News::Copying { ranks, piece } => {
                    self.machine.excuse(now, ranks);
                    self.muster.has_moved = true;
                    if let Some((id, offset, bytes)) = piece
                        && let Some(copy) = self.site.copies.get(&id)
                    {
                        copy.file().write_all_at(&bytes, offset)?;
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
            if self.muster.has_begun { launch.min_nodes.unwrap_or(1) } else { launch.nodes };
        self.machine.hold(present < needed);
        if present >= needed {
            (self.muster.has_begun, self.muster.shortage) = (true, None);
            let machines = counted(present, "machine", "machines");
            return format!("The run goes on with {machines}, and takes it back if it returns.");
        }
        self.muster.shortage.get_or_insert((now, Duration::ZERO));
        let patience = self.staff.run.blueprint.limits.startup;
        format!(
            "The run needs {needed} machines, and waits for them for {patience} (limits.startup)."
        )
    }

    pub(super) fn watch_machines(&mut self) {
        let Some(cluster) = &self.cluster else { return };
        let (now, muster) = (self.clock.read(), &mut self.muster);
        cluster.quiet_ranks(now).for_each(|ranks| self.machine.excuse(now, ranks));
        if now - muster.pulsed >= PULSE_INTERVAL {
            muster.pulsed = now;
            if stop_signal().is_some() {
                cluster.announce_stop();
            }
            if std::mem::take(&mut muster.has_moved) {
                cluster.relay_pulse();
                _ = self.site.relay_pulse();
            }
        }

        let Some((since, reminded)) = &mut muster.shortage else { return };
        let (waited, patience) = (now - *since, self.staff.run.blueprint.limits.startup);
        let roll_call = || {
            cluster
                .roll_call()
                .iter()
                .map(|line| format!("\n  {}", printable(line)))
                .collect::<String>()
        };
        if waited <= patience.0 {
            if waited > (2 * *reminded).max(FIRST_REMINDER) {
                *reminded = waited;
                tracing::info!("waiting for machines{}", roll_call());
            }
        } else if cluster.launch.min_nodes.is_some_and(|least| cluster.present() >= least) {
            tracing::warn!(
                "after {patience} (limits.startup), the run starts with the machines that it has{}",
                roll_call()
            );
            muster.has_begun = true;
            self.count_machines();
        } else {
            let (kind, what) = match muster.has_begun {
                true => {
                    (FaultKind::NodeLost, "there have been fewer machines than --min-nodes for")
                }
                false => (FaultKind::Startup, "machines have not joined within"),
            };
            let mut fault = Fault::new(kind, format_args!("{what} {patience} (limits.startup)"));
            (fault.notes, muster.shortage) = (cluster.roll_call(), None);
            self.machine.abort(fault);
        }
    }
}
