//! Tells the run folder and the terminal what has happened.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use trainer_base::Fault;
use trainer_base::text::printable;
use trainer_base::watch::lock;
use trainer_control::Event;
use trainer_store::{Record, RunFolder, Status, Summary};

use super::console::{Console, Position};
use super::folder::KeptFiles;
use crate::logging::Line;
use crate::protocol::KeptFile;

/// Steps left out of the speed: they make the plans and touch the memory for the first time.
const WARM_UP_STEPS: u64 = 3;

pub enum Ending {
    Finished,
    Stopped { signal: u8 },
    Failed(Fault),
}

impl Ending {
    /// The first fault is the one to report.
    fn unless(self, written: Result<(), Fault>) -> Self {
        match (self, written) {
            (Self::Failed(fault), _) | (_, Err(fault)) => Self::Failed(fault),
            (ending, Ok(())) => ending,
        }
    }
}

/// The summary so far.
struct Account {
    summary: Summary,
    last_event: Instant,
    timed: Duration,
    timed_samples: usize,
}

/// Shared with the watchdog, which closes the run if the supervisor gets stuck.
pub struct Recorder {
    folder: RunFolder,
    kept: Arc<KeptFiles>,
    console: Console,
    account: Mutex<Account>,
}

impl Recorder {
    pub fn new(folder: RunFolder, kept: Arc<KeptFiles>, console: Console, ranks: usize) -> Self {
        let summary = Summary { micro_batches: vec![0; ranks], ..Summary::default() };
        let account = Account {
            summary,
            last_event: Instant::now(),
            timed: Duration::ZERO,
            timed_samples: 0,
        };
        Self { folder, kept, console, account: Mutex::new(account) }
    }

    pub fn rank_started(&self, rank: usize, pid: Option<u32>) -> Result<(), Fault> {
        Ok(self.folder.log(&Record::event("rank_started").with("rank", rank).with("pid", pid))?)
    }

    pub fn relay(&self, rank: usize, line: Line) {
        self.console.print(Line { text: format!("rank {rank}: {}", line.text), ..line });
    }

    pub fn keep(&self, file: &KeptFile) -> Result<(), Fault> {
        Ok(self.folder.keep(&file.plugin, &file.name, &file.contents)?)
    }

    fn keep_waiting_files(&self) -> Result<(), Fault> {
        self.kept.take().iter().try_for_each(|file| self.keep(file))
    }

    pub fn record(&self, event: Event) -> Result<(), Fault> {
        lock(&self.account).add(&event);
        self.keep_waiting_files()?;
        let record = match event {
            Event::Step {
                step,
                epoch,
                planned_steps,
                samples,
                loss,
                rates,
                gradient_norm,
                figures,
                ..
            } => {
                self.console.advance(Position { step, planned_steps, epoch, loss });
                Record::event("step")
                    .with("step", step)
                    .with("epoch", epoch)
                    .with("loss", loss)
                    .with("lr", rates.first())
                    .with("samples", samples)
                    .with("gradient_norm", gradient_norm)
                    .with_figures(&figures)
            }
            Event::Evaluated { evaluation, samples } => {
                let (step, epoch, figures) =
                    (evaluation.step, evaluation.epoch, evaluation.figures);
                let shown: Vec<_> =
                    figures.iter().map(|f| format!("{} {:.4}", f.name, f.value)).collect();
                tracing::info!("eval at step {step}: {}", printable(&shown.join(", ")));
                let record = Record::event("eval").with("step", step).with("epoch", epoch);
                record.with("samples", samples).with_figures(&figures)
            }
            Event::Scored { samples } => Record::event("scored").with("samples", samples),
            Event::Revised { length } => Record::event("revised").with("samples", length),
            Event::Finished => return Ok(()),
        };
        Ok(self.folder.log(&record)?)
    }

    pub fn save_weights(&self, file: &[u8]) -> Result<(), Fault> {
        let hash = self.folder.write_weights(file)?;
        lock(&self.account).summary.weights_sha256 = Some(hash);
        Ok(())
    }

    /// Writes the summary. A run that cannot be written down has failed, however it went.
    pub fn close(&self, ending: Ending) -> Ending {
        let ending = ending.unless(self.keep_waiting_files());
        let mut summary = lock(&self.account).summary.clone();
        summary.status = match &ending {
            Ending::Finished => Status::Finished,
            Ending::Stopped { .. } => Status::Stopped,
            Ending::Failed(fault) => {
                // The fault still reaches the terminal, and it matters more than this error.
                _ = self.folder.log(&Record::fault(fault));
                Status::Failed
            }
        };
        let ending = ending.unless(self.folder.write_summary(&summary).map_err(Fault::from));
        if !matches!(ending, Ending::Failed(_)) {
            announce(&summary, self.folder.path());
        }
        ending
    }
}

impl Account {
    fn add(&mut self, event: &Event) {
        let since_last = std::mem::replace(&mut self.last_event, Instant::now()).elapsed();
        match event {
            Event::Step { step, samples, computed, .. } => {
                self.summary.steps = *step;
                let counts = self.summary.micro_batches.iter_mut().zip(computed);
                counts.for_each(|(total, &count)| *total += count as u64);
                if *step > WARM_UP_STEPS {
                    self.timed += since_last;
                    self.timed_samples += samples;
                    self.summary.samples_per_second =
                        Some(self.timed_samples as f64 / self.timed.as_secs_f64());
                }
            }
            Event::Evaluated { evaluation, samples } => {
                let record = Record::default().with("samples", samples);
                self.summary.eval = Some(record.with_figures(&evaluation.figures));
            }
            _ => {}
        }
    }
}

pub fn announce(summary: &Summary, folder: &Path) {
    let steps = summary.steps;
    let speed = summary
        .samples_per_second
        .map(|speed| format!(" at {speed:.0} samples/s"))
        .unwrap_or_default();
    match &summary.weights_sha256 {
        Some(hash) => {
            tracing::info!("finished {steps} steps{speed}; the run is in {}", folder.display());
            tracing::info!("weights_sha256 {}", printable(hash));
        }
        None => {
            tracing::info!("stopped after {steps} steps; the same command starts again from step 1")
        }
    }
}
