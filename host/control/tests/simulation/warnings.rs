//! A rank that lags, and one that grows.

use trainer_base::memory::Usage;
use trainer_control::*;

use super::blame::{Pair, done};
use super::chaos::Chaos;
use super::scenario::Scenario;
use super::world::run;

fn warnings(events: Vec<Notice>) -> Vec<(usize, String)> {
    let warnings = events.into_iter().filter_map(|event| match event {
        Notice::Warning { rank, message } => Some((rank, message)),
        _ => None,
    });
    warnings.collect()
}

#[test]
fn a_steadily_slow_rank_is_named_once_and_is_no_fault() {
    for (ranks, slow_rank) in [(2, Some(0)), (4, Some(2)), (4, None), (1, Some(0))] {
        let length = Length { epochs: Some(40), max_steps: None };
        let run = run(&Scenario { length, slow_rank, ..Scenario::plain(ranks) }, Chaos::calm(0));
        assert_eq!(run.faults().count(), 0);
        let named = warnings(run.events.clone()).into_iter().map(|(rank, _)| rank);
        assert!(named.eq(slow_rank.filter(|_| ranks > 1)), "{ranks} ranks, {slow_rank:?}");
    }
}

#[test]
fn memory_that_keeps_growing_after_the_first_step_is_reported_with_its_owner() {
    let holding = |pair: &mut Pair, leaked: u64| {
        let owners = [("the model".into(), 900 << 20), ("a plugin".into(), leaked << 20)].into();
        let memory = Usage { resident: (900 + leaked) << 20, planned: 0, owners };
        let beat = Report::Heartbeat { phase: Phase::Idle, progress: 0, waiting: 0, memory };
        warnings(pair.tell(1, beat))
    };
    let mut pair = Pair::new();
    assert!([1000, 3000, 0].into_iter().all(|leaked| holding(&mut pair, leaked).is_empty()));
    pair.tell(1, done(1, 6.0));
    assert!([100, 300, 400, 500].into_iter().all(|leaked| holding(&mut pair, leaked).is_empty()));
    let message = "its memory keeps growing, from 1000 MiB to 1700 MiB; most of the growth is in \
                   a plugin (800 MiB)";
    assert_eq!(holding(&mut pair, 800), [(1, message.into())]);
}

#[test]
fn memory_for_larger_plans_is_no_growth() {
    let holding = |pair: &mut Pair, [resident, planned]: [u64; 2]| {
        let owners = [("the model".into(), resident << 20)].into();
        let memory = Usage { resident: resident << 20, planned: planned << 20, owners };
        let beat = Report::Heartbeat { phase: Phase::Idle, progress: 0, waiting: 0, memory };
        warnings(pair.tell(1, beat)).len()
    };
    let mut pair = Pair::new();
    assert_eq!(holding(&mut pair, [1500, 1000]), 0);
    pair.tell(1, done(1, 6.0));
    let larger = [[600, 1200], [1100, 1200], [1700, 1200], [700, 3000], [2400, 3000], [3500, 3000]];
    assert_eq!(larger.map(|usage| holding(&mut pair, usage)), [0; 6]);
    assert_eq!([[4500, 3000], [6000, 3000]].map(|usage| holding(&mut pair, usage)), [0, 1]);
}
