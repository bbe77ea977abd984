//! What the plugins are asked, and when.

use trainer_control::*;

use super::chaos::Chaos;
use super::scenario::{EVAL_LENGTH, Scenario, TRAIN_LENGTH};
use super::script::{Call, Script};
use super::world::run;

/// Two epochs, cut short at step 8.
fn short(ranks: usize) -> Scenario {
    let mut scenario = Scenario::plain(ranks);
    scenario.length = Length { epochs: Some(2), max_steps: Some(8) };
    scenario.script.is_active = true;
    scenario
}

#[test]
fn plugins_are_asked_the_same_things_at_any_rank_count_and_timing() {
    let expected = run(&short(1), Chaos::calm(0)).script.calls.clone();
    for seed in 0..100 {
        let found = run(&short(2 + seed as usize % 9), Chaos::calm(seed));
        assert_eq!(found.script.calls, expected, "seed {seed}");
        assert_eq!(found.faults().count(), 0);
    }
}

fn index_in(record: &str) -> u64 {
    record.split_once(' ').unwrap().0.parse().unwrap()
}

#[test]
fn samples_reach_plugins_once_and_in_order_and_a_closing_evaluation_reaches_no_scheduler() {
    let run = run(&short(3), Chaos::calm(7));
    let (mut observed, mut folded, mut told) = (Vec::new(), Vec::new(), Vec::new());
    for call in &run.script.calls {
        match call {
            Call::Observe(indices) if told.is_empty() => observed.extend(indices),
            Call::Fold(records) => folded.extend(records.iter().map(|it| index_in(it))),
            Call::Evaluated(step) => told.push(*step),
            _ => {}
        }
    }
    let trained: Vec<&u64> = run.host.used.range(1..=5).flat_map(|(_, (_, used))| used).collect();
    assert_eq!((observed.len() as u64, &observed), (TRAIN_LENGTH, &trained));
    assert!(folded.into_iter().eq((0..EVAL_LENGTH).chain(0..EVAL_LENGTH)));
    assert_eq!(told, [5]);

    let evaluations = run.events.iter().filter_map(|event| match event {
        Notice::Evaluated { evaluation, samples, .. } => Some((evaluation.step, *samples)),
        _ => None,
    });
    assert!(evaluations.eq([(5, EVAL_LENGTH), (8, EVAL_LENGTH)]));
}

fn epochs(count: u64) -> Length {
    Length { epochs: Some(count), max_steps: None }
}

fn train_state_at_step_12(length: Length, script: &Script) -> TrainState {
    let saves = SavePolicy { every_steps: Some(12), ..SavePolicy::default() };
    let scenario = Scenario { length, saves, script: script.clone(), ..Scenario::plain(2) };
    run(&scenario, Chaos::calm(0)).saves[0].0.train_state.clone()
}

#[test]
fn a_run_can_be_extended_only_if_its_past_learning_rates_would_be_the_same() {
    let mut script = Script::default();
    let TrainState { cursor: short, history, .. } = train_state_at_step_12(epochs(3), &script);
    let long = train_state_at_step_12(epochs(5), &script).cursor;
    assert_eq!(short.in_run_of(epochs(5), &history, &[], &mut script.clone()), Ok(Some(long)));
    assert!(short.lies_within(epochs(3)) && !short.lies_within(epochs(2)));
    let steps = |count| Length { epochs: None, max_steps: Some(count) };
    assert!(short.lies_within(steps(12)) && !short.lies_within(steps(11)));

    let mut stopping = script.clone();
    stopping.stops_at = Some(4);
    assert_eq!(short.in_run_of(epochs(5), &history, &[], &mut stopping), Ok(None));

    script.anneals = true;
    let TrainState { cursor: annealed, history, .. } = train_state_at_step_12(epochs(3), &script);
    assert_eq!(annealed.in_run_of(epochs(5), &history, &[], &mut script.clone()), Ok(None));
    assert!(annealed.in_run_of(steps(15), &history, &[], &mut script).unwrap().is_some());
}
