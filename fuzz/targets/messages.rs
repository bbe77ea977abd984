//! What machines and ranks send one another, decoded in this process. A rank's report then takes the
//! place of a true one in a short job.
//!
//! An input is a byte for the type of message, one for the place of a report, and a frame's body.

#![no_main]

use std::mem::discriminant;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde::Serialize;
use serde::de::DeserializeOwned;
use trainer_base::{Fault, FaultKind};
use trainer_control::{Ending, Report};
use trainer_fuzz::{job, mutate};
use trainer_rank::protocol::{self, Header, Input, Message, Setup};
use trainer_sandbox::Digests;
use trainer_supervisor::{Fingerprint, Frame, ToAgent, ToCoordinator};

const RANKS_MESSAGE: u8 = 0;
const TYPES: u8 = 5;

fuzz_target!(init: trainer_fuzz::write_seeds(seeds()), |bytes: &[u8]| {
    receive(bytes);
});

fuzz_mutator!(|bytes: &mut [u8], length: usize, most: usize, seed: u32| {
    mutate::with_edges(bytes, length, most, seed)
});

fn body(message: &impl Serialize) -> Vec<u8> {
    protocol::encode(message).unwrap().split_off(size_of::<Header>())
}

/// An agent passes on what it has decoded, so that must decode again.
fn decode<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let message: T = protocol::decode(bytes).ok()?;
    Some(protocol::decode(&body(&message)).unwrap())
}

/// `None` if it cannot be decoded.
fn receive(bytes: &[u8]) -> Option<()> {
    let &[kind, place, ref bytes @ ..] = bytes else { return None };
    match kind % TYPES {
        RANKS_MESSAGE => match decode(bytes)? {
            Message::Report(report) => report_in_job(&report, place),
            Message::Read { files, .. } => {
                let digests = Digests::default();
                files.into_iter().for_each(|file| _ = digests.merge(file));
            }
            _ => {}
        },
        1 => {
            if let Frame::Message(ToCoordinator::Hello(hello)) = decode(bytes)? {
                Fingerprint::default().difference(&hello.fingerprint);
            }
        }
        2 => _ = decode::<Frame<ToAgent>>(bytes)?,
        3 => _ = decode::<Input>(bytes)?,
        _ => _ = decode::<Setup>(bytes)?,
    }
    Some(())
}

/// It replaces the report at that place, and each later one of its kind.
fn report_in_job(report: &Report, place: u8) {
    let mut places = 0..;
    job::run(job::first_state(), |true_one| {
        let is_same_kind = discriminant(true_one) == discriminant(report);
        let (nth, place) = (places.next().unwrap_or(0), place % 64);
        if nth == u32::from(place) || nth > place.into() && is_same_kind {
            let mut new = report.clone();
            if let Some(((generation, number), true_ones)) = order(&mut new).zip(order(true_one)) {
                (*generation, *number) = (*true_ones.0, *true_ones.1);
            }
            *true_one = new;
        }
    });
}

/// The generation and number of the order that it answers.
fn order(report: &mut Report) -> Option<(&mut u64, &mut u64)> {
    match report {
        Report::Gathered { generation, number, .. }
        | Report::Done { generation, number, .. }
        | Report::Failed { generation, number: Some(number), .. } => Some((generation, number)),
        _ => None,
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let mut reports = Vec::new();
    let run = job::run(job::first_state(), |report| reports.push(report.clone()));
    assert_eq!(run.ending, Some(Ending::Finished));
    for kind in [FaultKind::PluginError, FaultKind::NonFinite, FaultKind::RankStall] {
        let mut fault = Fault::new(kind, "it failed");
        (fault.set, fault.index, fault.sample_is_bad) = (Some(0), Some(2), true);
        reports.push(Report::Failed { generation: 1, number: Some(0), fault });
    }
    let reports = reports.into_iter().map(|it| body(&Message::Report(it)));
    let reports = reports.map(|body| [vec![RANKS_MESSAGE, 3], body].concat());

    // In postcard, any variant's number and then zeros or ones is nearly always a message.
    let starts = (0..TYPES).flat_map(|kind| (0..12).map(move |variant| (kind, variant)));
    let starts = starts.flat_map(|(kind, nth)| [vec![kind, 0, nth], vec![kind, 0, 0, nth]]);
    let plain =
        starts.flat_map(|start| [0, 1].map(|fill| [start.clone(), vec![fill; 200]].concat()));
    plain.filter(|seed| receive(seed).is_some()).chain(reports).collect()
}
