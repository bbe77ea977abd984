//! Two ranks whose every message the test dictates.

use std::time::Duration;

use trainer_base::memory::Usage;
use trainer_base::{Fault, FaultKind, Limits};
use trainer_control::*;

use super::scenario::Scenario;
use super::script::Script;

pub struct Pair {
    pub coordinator: Coordinator,
    script: Script,
    generation: u64,
}

impl Pair {
    /// Both have joined, and have their first orders.
    pub fn new() -> Self {
        let scenario = Scenario::plain(2);
        let (snapshot, rank_facts) = (scenario.start(), [("data".into(), "a".into())].into());
        let schedule = Schedule { limits: Limits::default(), ..scenario.schedule };
        let coordinator = Coordinator::new(Start {
            is_state_large: false,
            is_sharded: false,
            schedule,
            saves: scenario.saves,
            ranks: 2,
            rank_facts,
            snapshot,
        });
        let mut pair = Self { coordinator, script: scenario.script, generation: 1 };
        pair.both(&Report::Ready([("data".into(), "a".into())].into()));
        pair.both(&Report::Joined);
        pair
    }

    pub fn tell(&mut self, rank: usize, report: Report) -> Vec<Notice> {
        self.coordinator.on_report(Duration::ZERO, rank, report);
        self.events()
    }

    fn both(&mut self, report: &Report) -> Vec<Notice> {
        (0..2).flat_map(|rank| self.tell(rank, report.clone())).collect()
    }

    fn events(&mut self) -> Vec<Notice> {
        let mut events = Vec::new();
        while let Some(action) = self.coordinator.poll(&mut self.script) {
            match action {
                Action::Record(event) => events.push(event),
                Action::Send { command: Command::Halt { generation, .. }, .. } => {
                    self.generation = generation
                }
                _ => {}
            }
        }
        events
    }

    fn failed(&self, kind: FaultKind) -> Report {
        Report::Failed {
            generation: self.generation,
            number: Some(0),
            fault: Fault::new(kind, "oh"),
        }
    }

    fn halted(&self, step: u64, awaited: &[usize]) -> Report {
        let state_digest = Some(StateDigest { step, variables: 1, optimizer: 1, finite: true });
        let (generation, awaited) = (self.generation, awaited.to_vec());
        Report::Halted {
            generation,
            joined: Some(generation - 1),
            step: Some(step),
            state_digest,
            awaited,
        }
    }
}

pub fn done(generation: u64, loss: f32) -> Report {
    let outcome = Outcome { totals: vec![loss, 3.0], ..Outcome::default() };
    Report::Done { generation, number: 0, outcome }
}

fn faults(events: Vec<Notice>) -> Vec<(Fault, bool)> {
    let faults = events.into_iter().filter_map(|event| match event {
        Notice::Fault { fault, ends_run, .. } => Some((fault, ends_run)),
        _ => None,
    });
    faults.collect()
}

/// Lets time pass while rank 0 waits for rank 1, and gives the first fault with its second.
fn first_fault(beat: impl Fn(u64) -> Option<(Phase, u64)>) -> Option<(u64, Fault)> {
    let mut pair = Pair::new();
    (0..1000).find_map(|second| {
        let now = Duration::from_secs(second);
        let peer = beat(second).map(|(phase, progress)| (1, phase, progress, 0));
        for (rank, phase, progress, waiting) in
            [(0, Phase::Reducing, 0, second)].into_iter().chain(peer)
        {
            let beat = Report::Heartbeat { phase, progress, waiting, memory: Usage::default() };
            pair.coordinator.on_report(now, rank, beat);
        }
        pair.coordinator.on_time(now);
        Some((second, faults(pair.events()).into_iter().next()?.0))
    })
}

#[test]
fn the_rank_that_waits_is_never_the_one_blamed() {
    let (second, fault) = first_fault(|_| None).unwrap();
    assert_eq!((second, fault.kind, fault.rank), (6, FaultKind::RankSilent, Some(1)));

    let (second, fault) = first_fault(|_| Some((Phase::Loading, 1))).unwrap();
    assert_eq!(
        (second, fault.kind, fault.rank, fault.step),
        (61, FaultKind::RankStall, Some(1), Some(1))
    );
    assert!(fault.message.ends_with("(limits.stall)"));
}

#[test]
fn slow_work_that_progresses_is_not_a_fault() {
    assert_eq!(first_fault(|second| Some((Phase::Computing, second / 50))), None);
}

#[test]
fn a_report_from_another_generation_commits_nothing_and_a_differing_one_is_a_fault() {
    let after = |report| {
        let mut pair = Pair::new();
        pair.tell(0, done(1, 6.0));
        pair.tell(1, report)
    };
    assert!(matches!(after(done(1, 6.0))[..], [Notice::Step(Step { step: 1, loss: 2.0, .. })]));
    assert_eq!(after(done(0, 6.0)), []);
    assert!(matches!(
        &after(done(1, 7.0))[..],
        [Notice::Fault { fault, .. }, Notice::RolledBack { step: 0 }] if fault.kind == FaultKind::Divergence
    ));
}

#[test]
fn a_rank_that_differs_is_refused_with_the_field() {
    let mut pair = Pair::new();
    pair.coordinator.on_exit(Duration::ZERO, 1, "died");
    pair.events();
    let (fault, _) =
        faults(pair.tell(1, Report::Ready([("data".into(), "b".into())].into()))).remove(0);
    assert_eq!((fault.kind, fault.rank), (FaultKind::Mismatch, Some(1)));
    assert!(fault.message.contains("its data has b, and the run's has a"));
}

#[test]
fn a_timeout_that_no_rank_is_awaited_for_still_counts_as_a_try() {
    let mut pair = Pair::new();
    for is_last in [false, false, true] {
        pair.tell(0, pair.failed(FaultKind::RankStall));
        let found = faults(pair.both(&pair.halted(0, &[])));
        assert!(matches!(&found[..], [(fault, ends)] if fault.step == Some(1) && *ends == is_last));
    }
}

#[test]
fn a_step_that_a_rank_has_applied_is_not_recorded_as_skipped() {
    let mut pair = Pair::new();
    pair.tell(0, pair.failed(FaultKind::NonFinite));
    pair.both(&pair.halted(0, &[]));
    pair.tell(0, pair.failed(FaultKind::NonFinite));
    pair.tell(1, done(2, 6.0));
    pair.tell(0, pair.halted(0, &[]));
    let events = pair.tell(1, pair.halted(1, &[]));
    assert!(matches!(events[..], [Notice::Step(Step { step: 1, skipped: false, .. })]));
}
