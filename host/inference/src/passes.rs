//! Runs a trained model over a dataset, with the micro-batches and keys of an evaluation in
//! training. Each rank is a thread here, since there is no state that a crash could lose.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::mpsc::{Receiver, SyncSender};
use std::sync::{Arc, mpsc};
use std::thread;

use trainer_base::limits::ORDERS_AHEAD;
use trainer_base::output::print_error;
use trainer_base::thread_status::StatusTable;
use trainer_base::watch::{Cancel, Wait};
use trainer_base::{Fault, lock};
use trainer_control::{MicroBatch, Order, Pass, Task, Work, allowance};
use trainer_cpu::Cpu;
use trainer_cuda::Cuda;
use trainer_executor::{Backend, Executor, Hardware, Input, cannot_start, load_for, on_device};
use trainer_loader::{LoadStats, Loaded, Loader, Pipeline, Request};
use trainer_sandbox::{Note, with_retry};
use trainer_setup::Compute;

use crate::trained::Trained;

/// A micro-batch that is done.
pub struct Done {
    /// Each sample's index, with its fault if it was skipped. The pass covers the others.
    pub samples: Vec<(u64, Option<Fault>)>,
    pub pass: Pass,
}

#[derive(Clone)]
pub struct Passes {
    pub trained: Arc<Trained>,
    pub compute: Compute,
    pub task: Task,
}

impl Passes {
    /// Shows `take` each micro-batch in order, with a function that names a sample.
    pub fn run(
        &self,
        mut take: impl FnMut(Done, &mut dyn FnMut(u64) -> Result<String, Fault>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let Trained { run_spec, source, length, .. } = &*self.trained;
        trainer_base::tuning::keep_freed_memory();
        let source = source.clone();
        let mut dataset =
            trainer_sandbox::Restartable::new(None, move || Pipeline::of_dataset(&source));
        let mut name = |index| with_retry(on_retry, || dataset.call(|it| it.name(index, None)));
        let (allowed, mut bad) = (allowance(run_spec.limits.bad_samples, *length), 0);
        let cancel = Cancel::default();
        let ranks = (0..self.compute.ranks).map(|rank| self.start(rank, cancel.clone()));
        let ranks = ranks.collect::<Result<Vec<_>, _>>()?;
        let limit = Some((run_spec.limits.stall, "limits.stall"));
        let outcome = self.micro_batches().zip(ranks.iter().cycle()).try_for_each(|(_, rank)| {
            let mut done = Wait { name: "a rank", limit, cancel: &cancel }.receive(rank)??;
            for (index, fault) in &mut done.samples {
                let Some(fault) = fault else { continue };
                (fault.sample, bad) = (name(*index).ok(), bad + 1);
                if bad > allowed {
                    let advice = "--set limits.bad_samples=1 allows any number";
                    let note = format!("No more than {allowed} may be skipped; {advice}.");
                    return Err(fault.clone().noting(note));
                }
                print_error(format_args!("warning: {}", fault.clone().noting("It is skipped.")));
            }
            take(done, &mut name)
        });
        cancel.cancel();
        outcome
    }

    /// The thread is abandoned, not joined: one that is stuck would never end.
    fn start(&self, rank: usize, cancel: Cancel) -> Result<Receiver<Result<Done, Fault>>, Fault> {
        let (this, (sender, results)) = (self.clone(), mpsc::sync_channel(ORDERS_AHEAD));
        let work = move || {
            if let Err(fault) = this.serve(rank, &cancel, &sender) {
                _ = sender.send(Err(fault));
            }
        };
        let thread = thread::Builder::new().name(format!("rank {rank}"));
        thread.spawn(work).map(|_| results).map_err(cannot_start)
    }

    fn micro_batches(&self) -> impl Iterator<Item = MicroBatch> {
        let Trained { resolved, length, loss_formula, order, .. } = &*self.trained;
        let mut batching = resolved.config.train.batching();
        if self.task == Task::Evaluate {
            batching = batching.as_seen_by(&loss_formula.objective);
        }
        (0..*length).step_by(batching.batch).flat_map(move |position| {
            let indices = order.indices(position..*length).take(batching.batch);
            let places: Vec<_> = indices.map(Some).collect();
            batching.cut(position, &places)
        })
    }

    fn serve(&self, rank: usize, cancel: &Cancel, results: &Results) -> Result<(), Fault> {
        cancel.bind_to_thread();
        match &self.trained.run_spec.hardware {
            Hardware::Cpu => self.serve_on::<Cpu>(rank, &self.compute.threads(), cancel, results),
            Hardware::Cuda(gpus) => {
                self.serve_on::<Cuda>(rank, &(*gpus.clone(), rank), cancel, results)
            }
        }
    }

    fn serve_on<D: Backend>(
        &self,
        rank: usize,
        place: &D::Place,
        cancel: &Cancel,
        results: &Results,
    ) -> Result<(), Fault> {
        let Trained { resolved, run_spec, source, state, .. } = &*self.trained;
        // Never dropped: freeing the memory of a GPU that hangs would hang too.
        let mut executor =
            ManuallyDrop::new(Executor::<D>::open(&resolved.library, run_spec, place)?);
        state.load_into(&mut executor.device).map_err(on_device)?;
        let threads = run_spec.loader_threads;
        let status_table =
            StatusTable::allocate(1 + threads).and_then(StatusTable::open).map_err(cannot_start)?;
        let sources = std::slice::from_ref(source);
        let (limits, stager) = (run_spec.limits, executor.device.stager());
        let loader =
            Loader::start(sources, threads, limits, &status_table, stager, |it, _| on_retry(it));
        let loader = loader.map_err(cannot_start)?;

        let order =
            Order { generation: 0, number: 0, task: self.task.clone(), work: Work::default() };
        let request = |micro: &MicroBatch| {
            let load = load_for(run_spec.key, &order, micro, None);
            loader.request(Request { set: 0, load, step: None, cancel: cancel.clone() })
        };
        let mut own = self.micro_batches().skip(rank).step_by(self.compute.ranks);
        let mut ahead = VecDeque::<(MicroBatch, Loaded)>::new();
        loop {
            let more = own.by_ref().take(ORDERS_AHEAD + threads - ahead.len());
            ahead.extend(more.map(|micro| (micro.clone(), request(&micro))));
            let Some((mut micro, mut loaded)) = ahead.pop_front() else { return Ok(()) };
            let mut samples: Vec<_> = micro.indices().map(|index| (index, None)).collect();
            let pass = loop {
                let pass = loaded.take(&mut LoadStats::default()).and_then(|batch| {
                    let input = Input::new(run_spec.key, &order, &micro, batch);
                    executor.run(&order.task, input, &on_retry)
                });
                let fault = match pass {
                    Ok(pass) => break pass,
                    Err(fault) => fault,
                };
                let place = micro.places.iter().position(|it| it.is_some() && *it == fault.index);
                let Some(place) = place.filter(|_| fault.sample_is_bad) else { return Err(fault) };
                (micro.places[place], samples[place].1) = (None, Some(fault));
                // The later ones hold the prefetch's budget, so they go behind this one again.
                let later: Vec<_> = ahead.drain(..).map(|(micro, _)| micro).collect();
                loaded = request(&micro);
                ahead.extend(later.into_iter().map(|micro| (micro.clone(), request(&micro))));
            };
            let mut methods = executor.device.new_conv_methods().into_iter();
            methods.try_for_each(|method| lock(&self.trained.conv_methods).note(rank, method))?;
            if results.send(Ok(Done { samples, pass })).is_err() {
                return Ok(());
            }
        }
    }
}

type Results = SyncSender<Result<Done, Fault>>;

/// A failure that the retry does not fix is reported in full later.
pub fn on_retry(note: Note) {
    if let Note::Recovered(fault) = note {
        tracing::warn!("{}", fault.noting("It succeeded in a fresh instance."));
    }
}
