//! Writes checkpoints and plugins' files on a thread of its own, while training continues.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::{io, thread};

use trainer_base::limits::{WAITING_SAVE_BYTES, WAITING_SAVES};
use trainer_base::thread_status::StatusTable;
use trainer_base::watch::{SLICE, await_thread};
use trainer_base::{Fault, FaultKind, SharedFile, lock, thread_status};
use trainer_checkpoint::{Checkpoint, DataFingerprints, Entry, Series};
use trainer_control::{CheckpointReason, Snapshot};
use trainer_executor::Hardware;
use trainer_executor::state::{StatePart, Verified};
use trainer_graph::{Buffer, Place, StateLayout};
use trainer_setup::preflight::Run;
use trainer_setup::{KeptFiles, Resolved};
use trainer_telemetry::Event;

use crate::digest_log::DigestLog;
use crate::job_status::CHECKPOINT_THREAD;
use crate::recorder::Recorder;
use crate::resume::ResumePoint;

pub struct CheckpointJob {
    pub snapshot: Snapshot,
    pub reason: CheckpointReason,
    pub copy: Arc<SharedFile>,
}

impl CheckpointJob {
    fn series(&self) -> Series {
        match &self.reason {
            CheckpointReason::Latest => Series::latest(),
            CheckpointReason::Best { metric, .. } => Series::best(metric),
            CheckpointReason::Fault => Series::fault(),
        }
    }
}

#[derive(Default)]
struct Queue {
    saves: VecDeque<CheckpointJob>,
    is_closing: bool,
    has_closed: bool,
    has_dropped: bool,
}

impl Queue {
    /// Drops the oldest save that a later one of its series replaces, if there is one.
    fn drop_one(&mut self) -> bool {
        let series: Vec<_> = self.saves.iter().map(CheckpointJob::series).collect();
        let replaced = (0..series.len()).find(|&at| series[at + 1..].contains(&series[at]));
        replaced.and_then(|at| self.saves.remove(at)).is_some()
    }
}

pub struct CheckpointWriter {
    recorder: Arc<Recorder>,
    kept: Arc<KeptFiles>,
    pub digest_log: DigestLog,
    state_layout: StateLayout,
    whole_state: StatePart,
    /// Digested once, when the run starts.
    frozen: Verified,
    /// Of their file in the run folder, once that is written.
    frozen_sha256: OnceLock<String>,
    schedule: String,
    data: DataFingerprints,
    device: String,
    hardware: Hardware,
    keep: usize,
    queue: Mutex<Queue>,
    /// The latest verified state, in case the supervisor gets stuck.
    reserve: Mutex<Option<CheckpointJob>>,
    /// Held while a checkpoint is written.
    writing: Mutex<()>,
    /// The first write that failed for good.
    pub failure: OnceLock<Fault>,
}

impl CheckpointWriter {
    pub fn start(
        recorder: Arc<Recorder>,
        kept: Arc<KeptFiles>,
        digest_log: DigestLog,
        (resolved, run, start): (&Resolved, &Run, &ResumePoint),
        status_table: Arc<StatusTable>,
    ) -> io::Result<Arc<Self>> {
        let (state_layout, data, hardware) =
            (run.state_layout.clone(), run.data.clone(), run.run_spec.hardware.clone());
        let (queue, reserve, writing, failure) = Default::default();
        let checkpoint_writer = Arc::new(Self {
            recorder,
            kept,
            digest_log,
            state_layout,
            whole_state: StatePart::whole(&run.layout, &run.state_layout),
            frozen: Verified::new(start.state.frozen.clone(), None)?,
            frozen_sha256: start.frozen_sha256.clone().map(OnceLock::from).unwrap_or_default(),
            schedule: resolved.schedule_hash(),
            data,
            device: run.run_spec.device_kind(),
            hardware,
            keep: resolved.config.checkpoint.keep,
            queue,
            reserve,
            writing,
            failure,
        });
        let this = checkpoint_writer.clone();
        thread::Builder::new().name("checkpoints".into()).spawn(move || {
            status_table.register(CHECKPOINT_THREAD);
            this.serve();
        })?;
        Ok(checkpoint_writer)
    }

    /// Never waits. If the disk cannot keep up, checkpoints that would soon be replaced are dropped.
    pub fn save(&self, save: CheckpointJob) {
        let mut queue = lock(&self.queue);
        queue.saves.push_back(save);
        let room = WAITING_SAVES.min(WAITING_SAVE_BYTES / self.state_layout.bytes.max(1));
        if queue.saves.len() > room
            && queue.drop_one()
            && !std::mem::replace(&mut queue.has_dropped, true)
        {
            tracing::warn!("the disk cannot keep up with the checkpoints, so some are dropped");
        }
    }

    /// Says whether the snapshot is a new one.
    pub fn hold_in_reserve(&self, snapshot: &Snapshot, copy: &Arc<SharedFile>) -> bool {
        let mut reserve = lock(&self.reserve);
        let is_new = reserve.as_ref().is_none_or(|held| held.snapshot.id != snapshot.id);
        if is_new {
            let (snapshot, copy) = (snapshot.clone(), copy.clone());
            *reserve = Some(CheckpointJob { snapshot, reason: CheckpointReason::Latest, copy });
        }
        is_new
    }

    /// Writes the reserve on the calling thread, and gives its step. It does not if a checkpoint is
    /// being written, since that may be what is stuck.
    pub fn save_reserve(&self) -> Option<u64> {
        let (_turn, save) = (self.writing.try_lock().ok()?, lock(&self.reserve).take()?);
        self.write(&save).ok().map(|()| save.snapshot.state_digest.step)
    }

    /// Returns once all is written or given up. The thread's own waits have the deadlines.
    pub fn close(&self, is_urgent: bool) {
        let mut queue = lock(&self.queue);
        while is_urgent && queue.saves.len() > self.keep && queue.drop_one() {}
        queue.is_closing = true;
        drop(queue);
        await_thread("checkpoints", || lock(&self.queue).has_closed);
    }

    fn serve(&self) {
        loop {
            let (save, is_closing) = {
                let mut queue = lock(&self.queue);
                (queue.saves.pop_front(), queue.is_closing)
            };
            for file in self.kept.take() {
                let write = || self.recorder.folder.keep(&file.plugin, &file.name, &file.contents);
                self.note(self.recorder.persist(write));
            }
            match save {
                Some(save) => {
                    let _turn = lock(&self.writing);
                    self.note(self.write(&save));
                }
                None if is_closing => {
                    self.note(self.recorder.persist(|| self.digest_log.write()));
                    return lock(&self.queue).has_closed = true;
                }
                None => thread::sleep(SLICE),
            }
        }
    }

    fn note(&self, written: Result<(), Fault>) {
        thread_status::begin("idle");
        if let Err(fault) = written {
            self.failure.get_or_init(|| fault);
        }
    }

    fn write(&self, save: &CheckpointJob) -> Result<(), Fault> {
        let entry = Entry { series: save.series(), step: save.snapshot.state_digest.step };
        thread_status::begin(&format!("saving step {}", entry.step));
        let (best, keep) = match save.reason {
            CheckpointReason::Best { value, .. } => (Some(value), 1),
            _ => (None, self.keep),
        };
        let read = self.reader(&save.copy, &save.snapshot)?;
        if self.state_layout.frozen_bytes > 0 && self.frozen_sha256.get().is_none() {
            let write = || self.recorder.folder.write_frozen(&self.state_layout, &read);
            _ = self.frozen_sha256.set(self.recorder.persist(write)?);
        }
        let checkpoint = Checkpoint {
            frozen_sha256: self.frozen_sha256.get().cloned(),
            train_state: save.snapshot.train_state.clone(),
            data: self.data.clone(),
            schedule: Some(self.schedule.clone()),
            device: self.device.clone(),
            libraries: self.hardware.versions(),
            best,
        };
        let files = checkpoint.encode(&self.state_layout, &read)?;
        let checkpoints = self.recorder.folder.checkpoints();
        self.recorder.persist(|| {
            self.digest_log.write().and_then(|()| checkpoints.write(&entry, &files, keep))
        })?;

        let path = checkpoints.path(&entry);
        let path = std::path::absolute(&path).unwrap_or(path);
        let best = match &save.reason {
            CheckpointReason::Best { metric, .. } => Some(metric.clone()),
            _ => None,
        };
        let path = path.to_string_lossy().into();
        self.recorder.emit(Event::Checkpoint { step: entry.step, path, best });
        Ok(())
    }

    /// Reads the frozen tensors, and a copy that it has checked against the digest that the ranks agreed on.
    pub fn reader(
        &self,
        copy: &Arc<SharedFile>,
        Snapshot { state_digest, .. }: &Snapshot,
    ) -> Result<impl Fn(Buffer) -> io::Result<Vec<u8>>, Fault> {
        let state = Verified::new(copy.clone(), Some((&self.whole_state, *state_digest))).map_err(
            |error| {
                Fault::new(FaultKind::Divergence, format!("{error}, so it is not saved"))
                    .at_step(Some(state_digest.step))
            },
        )?;
        Ok(move |buffer: Buffer| match buffer.place {
            Place::Frozen(_) => self.frozen.read(buffer.span()),
            _ => state.read(buffer.span()),
        })
    }
}
