//! A rank process. It decides nothing: it prefetches for its orders, and executes them.

use std::mem::ManuallyDrop;
use std::process::ExitCode;
use std::sync::mpsc::Sender;
use std::sync::{Arc, mpsc};
use std::thread;

use trainer_base::command::BAD_INPUT;
use trainer_base::thread_status::StatusTable;
use trainer_base::watch::{Cancel, Wait};
use trainer_base::{Fault, SharedFile, logging, profile, tuning, watch};
use trainer_collective::PeerListener;
use trainer_control::{Command, Order, Phase, Report, TRAINING_SET, Task};
use trainer_cpu::Cpu;
use trainer_cuda::Cuda;
use trainer_executor::{
    Backend, DATA_KEYS, Executor, Hardware, Library, RunSpec, cannot_start, load_for, on_device,
    rank_facts, state,
};
use trainer_loader::{Loader, Pipeline, Request};
use trainer_sandbox::{Digests, Note, Sandbox};
use trainer_setup::KeptFile;

use crate::link::Link;
use crate::micro_batches::in_loading;
use crate::protocol;
use crate::protocol::{Input, Message, Setup};
use crate::worker::{Assignment, Worker};

pub fn main() -> ExitCode {
    let Ok((link, setup)) = Link::connect() else {
        eprintln!("error: a rank is started by `trainer` itself; see `trainer --help`");
        return ExitCode::from(BAD_INPUT);
    };
    let Err(fault) = match &setup.run_spec.hardware {
        Hardware::Cpu => serve::<Cpu>(link, &setup, &setup.threads),
        Hardware::Cuda(gpus) => serve::<Cuda>(link, &setup, &(*gpus.clone(), setup.local_rank)),
    };
    link.fail(fault)
}

fn serve<D: Backend>(
    link: &'static Link,
    setup: &Setup,
    place: &D::Place,
) -> Result<std::convert::Infallible, Fault> {
    let RunSpec { limits, code, loader_threads, .. } = &setup.run_spec;
    tuning::keep_freed_memory();
    logging::start(|line| link.send(&Message::Log(line)));
    watch::start_watchdog(|fault| link.fail(fault)).map_err(cannot_start)?;
    link.start_heartbeat(limits.silence).map_err(cannot_start)?;
    let status_table = SharedFile::open(setup.status_table).and_then(StatusTable::open);
    let status_table = status_table.map_err(cannot_start)?;
    if setup.is_profiled {
        profile::start_tracing();
    }
    status_table.register(0);
    link.enter(Phase::Starting);

    let keeper = Arc::new(move |plugin: &str, name: &str, contents| {
        link.send(&Message::Keep(KeptFile { plugin: plugin.into(), name: name.into(), contents }));
        Ok(())
    });
    let mut library = Library::open(Sandbox::new(*limits, keeper).map_err(cannot_start)?, code)?;
    let digests = SharedFile::open(setup.digests).and_then(|it| protocol::decode(&it.freeze()?));
    let digests = library.digests.insert(Arc::new(digests.map_err(cannot_start)?)).clone();
    let sources = library.sources(&setup.run_spec)?;
    let mut executor = Executor::<D>::open(&library, &setup.run_spec, place)?;
    state::attach_frozen(&mut executor.device, setup.frozen).map_err(on_device)?;
    let described =
        sources.iter().map(|it| Ok(Pipeline::of_dataset(it)?.raw_description().clone()));
    let facts = rank_facts(&described.collect::<Result<Vec<_>, Fault>>()?, executor.plans.layout());

    let on_retry = move |note: Note, request: &Request| {
        link.send(&Message::Note(note.map(|fault| in_loading(fault, request))));
    };
    let stager = executor.device.stager();
    let loader = Loader::start(&sources, *loader_threads, *limits, &status_table, stager, on_retry);
    let (loader, run_spec) = (loader.map_err(cannot_start)?, setup.run_spec.clone());
    let (sender, assignments) = mpsc::channel();
    let listener = thread::Builder::new().name("orders".into());
    let known = digests.clone();
    listener
        .spawn(move || listen(link, &loader, &run_spec, &known, &sender))
        .map_err(cannot_start)?;

    let peer_listener =
        setup.peer_listener.clone().map(|(ip, secret)| PeerListener::open(ip, secret));
    let peer_listener = peer_listener.transpose().map_err(cannot_start)?;
    peer_listener.iter().for_each(|it| link.send(&Message::Listening(it.port)));

    // Never dropped: freeing the memory of a GPU that hangs would hang too.
    let mut worker =
        ManuallyDrop::new(Worker::new(link, setup, executor, (sources, digests), peer_listener));
    link.enter(Phase::Idle);
    link.report(Report::Ready(facts));
    let wait = Wait { name: "an order", limit: None, cancel: &Cancel::default() };
    loop {
        worker.handle_command(wait.receive(&assignments)?)?;
        link.enter(Phase::Idle);
    }
}

/// Starts loading for each order as it comes, which is well before its turn. A halt takes effect
/// here, at once, whatever the step thread is waiting for.
fn listen(
    link: &Link,
    loader: &Loader,
    run_spec: &RunSpec,
    digests: &Digests,
    assignments: &Sender<Assignment>,
) {
    let (mut revision, mut cancel) = (None, Cancel::default());
    loop {
        let envelope = match link.next_input() {
            Input::Command(envelope) => *envelope,
            Input::Digests(files) => {
                files.into_iter().for_each(|seen| _ = digests.merge(seen));
                continue;
            }
            Input::Rescanned => {
                digests.forget(DATA_KEYS[TRAINING_SET]);
                continue;
            }
        };
        let mut batches = Vec::new();
        match &envelope.command {
            Command::Halt { .. } => cancel.cancel(),
            Command::HandOver { .. } | Command::Order(Order { task: Task::Probe { .. }, .. }) => {}
            Command::Join(membership) => {
                (revision, cancel) = (membership.revision.clone(), Cancel::default());
            }
            Command::Order(order) => {
                if let Task::Revise(revised) = &order.task {
                    revision = Some(revised.clone());
                }
                batches.extend(order.work.micro_batches.iter().map(|micro| {
                    let mut load = load_for(run_spec.key, order, micro, revision.as_ref());
                    load.left_out = run_spec.transforms_on_device(&order.task);
                    let (set, step) = (order.task.set(), order.task.step());
                    loader.request(Request { set, load, step, cancel: cancel.clone() })
                }));
            }
        }
        if assignments.send(Assignment { envelope, batches, cancel: cancel.clone() }).is_err() {
            return;
        }
    }
}
