//! The terminal, on a thread of its own: a reader who stops reading loses lines, but stops no step.

use std::collections::HashSet;
use std::io::{IsTerminal, Write};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use trainer_base::limits::{LOG_LINES, LOG_QUEUE, SHUTDOWN, Time};
use trainer_base::lock;
use trainer_base::logging::Line;
use trainer_base::shutdown::{briefly, wait_briefly};
use trainer_base::text::printable;

use crate::event::{Eval, Event};
use crate::progress::{Position, ProgressMeter, format_metric, wrapped};

/// How often a step gets a line where there is no progress bar.
const PLAIN_INTERVAL: Duration = Duration::from_secs(5);
/// Below the bar. The whole evaluation has been printed above it.
const EVALUATION_LINES: usize = 2;

enum Update {
    /// With the rank that it is from, if any.
    Line(Option<usize>, Line),
    Position(Position),
    /// With its step. The latest stays on screen.
    Evaluation(u64, Vec<String>),
    /// Answered by dropping it, once all before it is written.
    Close(SyncSender<()>),
}

#[derive(Clone)]
pub struct Console {
    updates: SyncSender<Update>,
    warnings: Arc<Mutex<Warnings>>,
    meter: Arc<Mutex<ProgressMeter>>,
}

/// Each warning once, whichever ranks gave it.
#[derive(Default)]
struct Warnings {
    seen: HashSet<String>,
    /// For the event log, which may not be open yet. Each has the rank that gave it first, if any.
    unlogged: Vec<(Option<usize>, String)>,
}

impl Console {
    pub fn start() -> io::Result<Self> {
        let (sender, updates) = sync_channel(LOG_QUEUE);
        thread::Builder::new().name("console".into()).spawn(move || serve(updates))?;
        Ok(Self { updates: sender, warnings: Arc::default(), meter: Arc::default() })
    }

    pub fn print(&self, line: Line) {
        self.keep_warning(None, &line);
        _ = self.updates.try_send(Update::Line(None, line));
    }

    /// Shows those events that a person should see.
    pub fn show(&self, event: &Event) {
        let warning = |text| Update::Line(None, Line { is_warning: true, text });
        let update = match event {
            Event::Step(step) => lock(&self.meter).count(step).map(Update::Position),
            Event::Eval(eval) => Some(Update::Evaluation(eval.step, eval_parts(eval))),
            Event::Fault(fault) if !fault.ends_run => Some(warning(fault.text.clone())),
            Event::RolledBack { step } => {
                Some(warning(format!("the run rolls back to step {step}, the last verified state")))
            }
            Event::Warning { rank, message } => {
                let rank = rank.map(|rank| format!("rank {rank}: ")).unwrap_or_default();
                Some(warning(rank + &printable(message)))
            }
            _ => None,
        };
        update.into_iter().for_each(|update| _ = self.updates.try_send(update));
    }

    fn keep_warning(&self, rank: Option<usize>, line: &Line) {
        let Warnings { seen, unlogged } = &mut *lock(&self.warnings);
        if line.is_warning && seen.len() < LOG_LINES && seen.insert(line.text.clone()) {
            unlogged.push((rank, line.text.clone()));
        }
    }

    pub fn take_warnings(&self) -> Vec<(Option<usize>, String)> {
        std::mem::take(&mut lock(&self.warnings).unlogged)
    }

    /// A warning that a plugin gave when the run was checked is not shown again for each rank.
    pub fn relay(&self, rank: usize, line: Line) {
        self.keep_warning(Some(rank), &line);
        _ = self.updates.try_send(Update::Line(Some(rank), line));
    }

    /// Writes what is queued, then the error that ends the run, if there is one.
    pub fn close(&self, error: Option<String>) {
        let (done, closed) = sync_channel(0);
        if self.updates.try_send(Update::Close(done)).is_ok() {
            wait_briefly("standard output", Time(SHUTDOWN), &closed);
        }
        if let Some(error) = error {
            briefly("standard error", Time(SHUTDOWN), move || {
                _ = writeln!(io::stderr(), "error: {error}")
            });
        }
    }
}

fn eval_parts(Eval { metrics, skipped, .. }: &Eval) -> Vec<String> {
    let metrics =
        metrics.iter().map(|(name, it)| format!("{} {}", printable(name), format_metric(it)));
    metrics.chain((*skipped > 0).then(|| format!("without {skipped} skipped"))).collect()
}

/// Write errors are ignored: a closed pipe is no reason to lose a run.
fn serve(updates: Receiver<Update>) {
    let is_terminal = io::stdout().is_terminal() && !ProgressDrawTarget::stdout().is_hidden();
    let (mut bar, mut last_plain, mut evaluation) = (None::<ProgressBar>, None::<Instant>, vec![]);
    let mut warned = HashSet::new();
    for update in updates {
        match update {
            Update::Line(Some(_), line) if warned.contains(&line.text) => {}
            Update::Line(rank, Line { is_warning, mut text }) => {
                match rank {
                    Some(rank) => text = format!("rank {rank}: {text}"),
                    None if is_warning && warned.len() < LOG_LINES => {
                        _ = warned.insert(text.clone())
                    }
                    None => {}
                }
                let write = || match is_warning {
                    true => _ = writeln!(io::stderr(), "warning: {text}"),
                    false => _ = writeln!(io::stdout(), "{text}"),
                };
                bar.as_ref().map_or_else(write, |bar| bar.suspend(write));
            }
            Update::Evaluation(step, parts) => {
                let write =
                    || _ = writeln!(io::stdout(), "eval at step {step}: {}", parts.join(", "));
                bar.as_ref().map_or_else(write, |bar| bar.suspend(write));
                evaluation = [vec!["last eval:".into()], parts].concat();
            }
            Update::Position(position) if is_terminal => {
                draw(bar.get_or_insert_with(new_bar), &position, &evaluation);
            }
            Update::Position(Position { step, planned_steps, parts }) => {
                if step == planned_steps
                    || last_plain.is_none_or(|it| it.elapsed() >= PLAIN_INTERVAL)
                {
                    last_plain = Some(Instant::now());
                    _ = writeln!(io::stdout(), "{}", parts.join(", "));
                }
            }
            Update::Close(_done) => bar.take().iter().for_each(ProgressBar::finish_and_clear),
        }
    }
}

/// The `console` crate leaves its colour out under `NO_COLOR`.
fn new_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar:.cyan} {percent:>3}%\n{msg}");
    ProgressBar::with_draw_target(None, ProgressDrawTarget::stdout())
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

fn draw(bar: &ProgressBar, position: &Position, evaluation: &[String]) {
    let width = console::Term::stdout().size().1.into();
    let last = wrapped(evaluation, width).into_iter().take(EVALUATION_LINES);
    let lines: Vec<_> = wrapped(&position.parts, width).into_iter().chain(last).collect();
    bar.update(|state| {
        state.set_len(position.planned_steps);
        state.set_pos(position.step);
    });
    bar.set_message(lines.join("\n"));
    bar.force_draw();
}
