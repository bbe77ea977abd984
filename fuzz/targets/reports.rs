//! A rank's report, in the place of a true one in a short job.
//!
//! An input is a byte for that place, and the report in postcard.

#![no_main]

use std::mem::discriminant;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use trainer_base::{Fault, FaultKind};
use trainer_control::{Ending, Report};
use trainer_fuzz::{job, mutate};

fuzz_target!(init: trainer_fuzz::write_seeds(seeds()), |bytes: &[u8]| {
    if let &[place, ref body @ ..] = bytes
        && let Ok(report) = postcard::from_bytes(body)
    {
        report_in_job(&report, place);
    }
});

fuzz_mutator!(|bytes: &mut [u8], length: usize, most: usize, seed: u32| {
    mutate::with_edges(bytes, length, most, seed)
});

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
    reports.iter().map(|report| postcard::to_extend(report, vec![3]).unwrap()).collect()
}
