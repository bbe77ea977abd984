//! Keeps the files that people watch: `report.html`, `tensorboard/` and the trace. Its thread reads
//! `events.jsonl` as that grows. No step waits for it, and the run continues if it fails or stalls.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use serde::{Deserialize, Serialize};
use std::os::unix::fs::FileExt;
use trainer_base::limits::{SHUTDOWN, Size, Time, WAITING_EVENT_BYTES, WAITING_SPANS};
use trainer_base::profile::Span;
use trainer_base::watch::{Cancel, Poll, Wait, moved, stop_signal};
use trainer_base::{SharedFile, lock, watch};
use trainer_checkpoint::{Appender, RunFolder, StoreError, TailReader};
use trainer_core::attributes::SavedType;
use trainer_graph::StateTensor;

use crate::event::Record;
use crate::report::Report;
use crate::tensorboard::{Picture, TensorBoard};
use crate::trace::Trace;

const ROUND: Duration = Duration::from_millis(500);
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
const HISTOGRAM_INTERVAL: Duration = Duration::from_secs(10);
/// Neither takes more than one part in this many of the time.
const TIME_SHARE: u32 = 200;
const WAITING_PREVIEWS: usize = 16;

#[derive(Default)]
struct Queue {
    previews: Vec<SamplePreview>,
    spans: Vec<(Option<usize>, Span)>,
}

#[derive(Default)]
pub struct Reporter {
    queue: Mutex<Queue>,
    /// The latest, with their step, until their histograms are made.
    weights: Mutex<Option<(u64, Arc<SharedFile>)>>,
    thread: OnceLock<Thread>,
    progress: AtomicU64,
    /// Of this attempt, which the log does not hold; 0 until its first step.
    pub planned_steps: AtomicU64,
    wants_spans: AtomicBool,
    is_closing: AtomicBool,
    has_closed: AtomicBool,
}

pub struct ReportOptions {
    pub folder: Arc<RunFolder>,
    /// The part of `events.jsonl` that earlier attempts wrote.
    pub earlier_bytes: u64,
    pub variables: Vec<StateTensor>,
    /// `None` unless a trace is wanted.
    pub trace_size: Option<Size>,
}

impl Reporter {
    pub fn start(options: ReportOptions) -> io::Result<Arc<Self>> {
        let wants_spans = options.trace_size.is_some().into();
        let reporter = Arc::new(Self { wants_spans, ..Self::default() });
        let this = reporter.clone();
        let handle = thread::Builder::new().name("report".into()).spawn(move || {
            watch::make_thread_expendable();
            if let Err(error) = ReportWriter::open(&this, options).map(ReportWriter::serve) {
                tracing::warn!("{error}; the run continues without its report");
            }
            this.wants_spans.store(false, Relaxed);
            this.has_closed.store(true, Relaxed);
        })?;
        reporter.thread.get_or_init(|| handle.thread().clone());
        Ok(reporter)
    }

    /// `copy` is a verified state.
    pub fn show_weights(&self, step: u64, copy: &Arc<SharedFile>) {
        *lock(&self.weights) = Some((step, copy.clone()));
        self.wake();
    }

    pub fn add_preview(&self, preview: SamplePreview) {
        let previews = &mut lock(&self.queue).previews;
        previews.extend((previews.len() < WAITING_PREVIEWS).then_some(preview));
    }

    pub fn show_spans(&self, rank: Option<usize>, more: Vec<Span>) {
        let spans = &mut lock(&self.queue).spans;
        if spans.len() < WAITING_SPANS && self.wants_spans.load(Relaxed) {
            spans.extend(more.into_iter().map(|span| (rank, span)));
        }
    }

    /// Waits for the last writes, as long as they make progress.
    pub fn close(&self) {
        self.is_closing.store(true, Relaxed);
        self.wake();
        let (limit, mut seen) = (Some((Time(SHUTDOWN), "shutdown")), 0);
        _ = Wait { name: "the report", limit, cancel: &Cancel::default() }.until(|slice| {
            if self.has_closed.load(Relaxed) {
                return Poll::Ready(());
            }
            thread::sleep(slice / 20);
            // A job that is told to stop may have little time left.
            if stop_signal().is_some() { Poll::Pending } else { moved(&self.progress, &mut seen) }
        });
    }

    fn wake(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }
}

/// A task that is done again once an interval is up, or later if it is costly.
struct Periodic {
    interval: Duration,
    due: Instant,
}

impl Periodic {
    fn every(interval: Duration) -> Self {
        Self { interval, due: Instant::now() }
    }

    fn run<T>(&mut self, is_forced: bool, task: impl FnOnce() -> T) -> Option<T> {
        let start = Some(Instant::now()).filter(|&now| is_forced || now >= self.due)?;
        let result = task();
        self.due = start + self.interval.max(start.elapsed() * TIME_SHARE);
        Some(result)
    }
}

struct ReportWriter<'a> {
    reporter: &'a Reporter,
    options: ReportOptions,
    events: TailReader,
    report: Report,
    tensorboard: TensorBoard,
    tensorboard_file: Appender,
    unwritten: Vec<u8>,
    trace: Option<(Trace, Appender)>,
}

impl<'a> ReportWriter<'a> {
    fn open(reporter: &'a Reporter, options: ReportOptions) -> Result<Self, StoreError> {
        let folder = &options.folder;
        let path = std::path::absolute(folder.path()).unwrap_or_default();
        let trace =
            options.trace_size.map(|most| folder.new_trace().map(|it| (Trace::new(most), it)));
        Ok(Self {
            reporter,
            events: folder.follow_events()?,
            report: Report::new(&path.file_name().unwrap_or_default().to_string_lossy()),
            tensorboard: TensorBoard::new(),
            tensorboard_file: folder.new_tensorboard_file()?,
            unwritten: Vec::new(),
            trace: trace.transpose()?,
            options,
        })
    }

    fn serve(mut self) {
        let [mut report, mut histograms] =
            [REPORT_INTERVAL, HISTOGRAM_INTERVAL].map(Periodic::every);
        let mut has_warned = false;
        loop {
            let is_last = self.reporter.is_closing.load(Relaxed);
            let read = self.read_events();
            self.report.planned_steps = self.reporter.planned_steps.load(Relaxed);
            let reported =
                report.run(is_last, || self.options.folder.write_report(&self.report.html()));
            self.drain_queue();
            if lock(&self.reporter.weights).is_some() {
                histograms.run(is_last, || self.make_histograms());
            }
            let outcome = self.write(is_last).and(read).and(reported.unwrap_or(Ok(())));
            if let Some(error) = outcome.err().filter(|_| !mem::replace(&mut has_warned, true)) {
                tracing::warn!("{error}; the report and TensorBoard may fall behind");
            }
            if is_last {
                return;
            }
            thread::park_timeout(ROUND);
        }
    }

    fn read_events(&mut self) -> Result<(), StoreError> {
        let Self { reporter, options, events, report, tensorboard, trace, .. } = self;
        while events.read_some(|offset, line| {
            let Some(record) = Record::parse(line) else { return };
            report.note(&record);
            if offset >= options.earlier_bytes {
                tensorboard.note(&record);
                trace.iter_mut().for_each(|(trace, _)| trace.mark(&record));
            }
        })? {
            reporter.progress.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    fn drain_queue(&mut self) {
        let Queue { previews, spans } = mem::take(&mut *lock(&self.reporter.queue));
        for SamplePreview { step, field, picture } in previews {
            let Picture { width, height, channels, pixels } = picture;
            self.tensorboard.image(
                step,
                &format!("samples/{field}"),
                width,
                height,
                channels,
                &pixels,
            );
        }
        if let Some((trace, _)) = &mut self.trace {
            spans.into_iter().for_each(|(rank, span)| trace.add(rank, span));
            self.reporter.wants_spans.store(!trace.is_full(), Relaxed);
        }
    }

    fn make_histograms(&mut self) {
        let Some((step, copy)) = lock(&self.reporter.weights).take() else { return };
        for part in self.options.variables.iter().filter(|part| part.dtype == SavedType::Float32) {
            let mut values = vec![0f32; part.buffer.count];
            let into = bytemuck::cast_slice_mut(&mut values);
            if copy.file().read_exact_at(into, part.buffer.span().start as u64).is_err() {
                return;
            }
            self.tensorboard.histogram(step, &format!("weights/{}", part.name), &values);
            self.reporter.progress.fetch_add(1, Relaxed);
        }
    }

    fn write(&mut self, is_last: bool) -> Result<(), StoreError> {
        let records = self.tensorboard.take();
        if self.unwritten.len() < WAITING_EVENT_BYTES {
            self.unwritten.extend(records);
        }
        let traced = self.trace.as_mut().map_or(Ok(()), |(trace, file)| {
            if is_last {
                trace.close();
            }
            file.append(&mut trace.bytes)
        });
        self.tensorboard_file.append(&mut self.unwritten).and(traced)
    }
}

/// Some images of a micro-batch, as the model is given them.
#[derive(Serialize, Deserialize)]
pub struct SamplePreview {
    pub step: u64,
    pub field: String,
    pub picture: Picture,
}
