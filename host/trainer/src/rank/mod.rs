//! A rank process. It decides nothing: it loads ahead for the orders it has, and carries them out.

mod link;
mod worker;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::{io, thread};

use trainer_base::watch::{self, Cancel, PROGRESS, Wait};
use trainer_base::{Fault, FaultKind, SharedFile};
use trainer_collective::{Exchange, Geometry};
use trainer_control::{Order, Phase, Report, Task};
use trainer_core::Key;
use trainer_cpu::Cpu;
use trainer_loader::{Load, Loaded, Loader, Revision};
use trainer_sandbox::{Index, Metric, Sandbox};

use self::link::Link;
use self::worker::Worker;
use crate::blueprint::{Blueprint, EVALUATION_SET, Library, TRAINING_SET};
use crate::logging;
use crate::programs::Programs;
use crate::protocol::{KeptFile, Message, Setup};

pub fn main() -> ExitCode {
    let Ok((link, setup)) = Link::connect() else {
        eprintln!("error: a rank is started by `trainer` itself; see `trainer --help`");
        return ExitCode::from(2);
    };
    let Err(fault) = serve(link, &setup);
    link.fail(fault)
}

fn serve(link: &'static Link, setup: &Setup) -> Result<std::convert::Infallible, Fault> {
    let Blueprint { limits, key, .. } = setup.blueprint;
    logging::start(|line| link.send(&Message::Log(line)));
    watch::start_watchdog(|fault| link.fail(fault)).map_err(cannot_start)?;
    link.start_heartbeat(limits.silence).map_err(cannot_start)?;

    let (mut worker, loader) = assemble(link, setup)?;
    let (sender, orders) = mpsc::channel();
    let listener = thread::Builder::new().name("orders".into());
    listener.spawn(move || listen(link, &loader, key, &sender)).map_err(cannot_start)?;
    link.report(Report::Ready);

    let cancel = &Cancel::default();
    loop {
        link.enter(Phase::Idle);
        let (order, batches) = Wait { name: "an order", limit: None, cancel }.receive(&orders)?;
        let outcome = worker.carry_out(&order, batches)?;
        link.report(Report::Done { generation: order.generation, number: order.number, outcome });
    }
}

fn assemble(link: &'static Link, setup: &Setup) -> Result<(Worker<Cpu>, Loader), Fault> {
    let Blueprint { key, limits, code, data, network, metrics, optimizer, .. } = &setup.blueprint;
    let keeper = Arc::new(move |plugin: &str, name: &str, contents| {
        link.send(&Message::Keep(KeptFile { plugin: plugin.into(), name: name.into(), contents }));
        Ok(())
    });
    let library = Library::inherit(Sandbox::new(*limits, keeper).map_err(cannot_start)?, code)?;
    let sources =
        data.iter().map(|spec| Ok(library.source(spec, Index::inherit(spec.index)?, *limits)));
    let sources = sources.collect::<Result<Vec<_>, Fault>>()?;
    let loader =
        Loader::start(&sources, setup.blueprint.loader_threads, *limits).map_err(cannot_start)?;

    let programs = Programs::open(&library, network, *limits)?;
    let metrics = metrics.iter().map(|spec| Metric::open(&library.bind(spec), &network.data));
    let metrics = metrics.collect::<Result<_, _>>()?;
    let layout = programs.layout().clone();
    let geometry =
        Geometry { ranks: setup.ranks, length: layout.sums_len(), leaves: setup.blueprint.leaves };
    let state = layout.initial_state(key.named("weights"));
    let device = Cpu::new(layout, optimizer.clone(), state, setup.threads, &PROGRESS)
        .map_err(cannot_start)?;

    let exchange = join_exchange(setup, geometry).map_err(cannot_start)?;
    link.on_progress(exchange.pulse());
    let export = SharedFile::inherit(setup.export).map_err(cannot_start)?;
    Ok((Worker { link, key: *key, programs, metrics, device, exchange, export }, loader))
}

fn join_exchange(setup: &Setup, geometry: Geometry) -> io::Result<Exchange> {
    // Longer than the supervisor waits, so that it names the late rank before a waiting one gives up.
    let limits = &setup.blueprint.limits;
    let patience = trainer_base::limits::Time(2 * limits.stall.0 + limits.silence.0);
    let shared = SharedFile::inherit(setup.exchange)?;
    Exchange::join(&shared, geometry, setup.rank, patience, Cancel::default())
}

/// Starts loading for each order as it comes, which is well before its turn.
fn listen(link: &Link, loader: &Loader, key: Key, orders: &Sender<(Order, Vec<Loaded>)>) {
    let mut revision = None;
    loop {
        let mut order = link.next_order();
        if let Task::Revise { bytes, length } = &mut order.task {
            revision = Some(Arc::new(Revision { bytes: std::mem::take(bytes), length: *length }));
        }
        let (source, revision) = match order.task {
            Task::Evaluate | Task::Predict => (EVALUATION_SET, None),
            _ => (TRAINING_SET, revision.as_ref()),
        };
        let epoch_key = pass_key(key, &order).named("transforms");
        let batches = order.work.micro_batches.iter().map(|micro| {
            let (indices, position) = (micro.indices.clone(), micro.position);
            loader
                .request(source, Load { indices, epoch_key, position, revision: revision.cloned() })
        });
        let batches = batches.collect();
        if orders.send((order, batches)).is_err() {
            return;
        }
    }
}

/// The key of all that is random in a pass over the data. Every evaluation has the same one, so
/// that two of them differ by the weights alone.
fn pass_key(key: Key, order: &Order) -> Key {
    match order.task {
        Task::Train { .. } => key.named("train").at(order.work.epoch),
        Task::Score { .. } => key.named("score").at(order.work.epoch),
        _ => key.named("evaluate"),
    }
}

fn cannot_start(cause: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Startup, format_args!("the rank cannot start: {cause}"))
}
