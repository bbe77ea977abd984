//! Recurring faults, and the limit on each.

use trainer_base::limits::{BAD_STEPS_TOGETHER, TRIES};
use trainer_control::*;

use super::chaos::{Chaos, InjectedFault};
use super::scenario::Scenario;
use super::world::{Run, run};

fn calmly(scenario: &Scenario) -> Run {
    run(scenario, Chaos::calm(0))
}

fn last_saved(run: &Run) -> u64 {
    let (snapshot, reason) = run.saves.last().unwrap();
    assert_eq!(*reason, CheckpointReason::Latest);
    snapshot.state_digest.step
}

#[test]
fn work_that_kills_its_rank_gets_three_tries_and_then_the_run_ends_with_a_checkpoint() {
    for ranks in 1..=5 {
        let run = calmly(&Scenario { deadly_step: Some(8), ..Scenario::plain(ranks) });
        assert!(run.failure().contains("The same work has failed in this way 3 times"));
        assert!(run.faults().map(|fault| fault.step).eq([Some(8); TRIES]), "{ranks} ranks");
        assert_eq!(last_saved(&run), if ranks > 1 { 7 } else { run.last.state_digest.step });
    }
}

#[test]
fn a_rank_that_cannot_be_replaced_is_dropped_unless_it_is_the_last() {
    let scenario = |ranks| {
        let length = Length { epochs: Some(9), max_steps: None };
        Scenario { length, irreplaceable: Some(0), ..Scenario::plain(ranks) }
    };
    let crashed = |ranks| {
        let runs =
            (0..).map(|seed| run(&scenario(ranks), Chaos::of(seed, &[InjectedFault::Crash], 1)));
        runs.take(100).find(|run| run.faults().count() == 1 + TRIES).unwrap()
    };
    let run = crashed(3);
    assert!(run.faults().last().unwrap().to_string().contains("continues with fewer ranks (2)"));
    assert_eq!(run.steps().last().unwrap().computed.len(), 2);
    assert_eq!(run.last.state_digest, calmly(&scenario(1)).last.state_digest);
    assert!(crashed(1).failure().contains("no rank is left"));
}

#[test]
fn bad_samples_are_skipped_within_their_budget() {
    let with = |indices: &[u64], share| {
        let mut scenario = Scenario::plain(3);
        scenario.bad_samples = indices.iter().map(|&index| (TRAINING_SET, index)).collect();
        scenario.bad_samples.extend((share > 0.0).then_some((EVALUATION_SET, 5)));
        scenario.schedule.limits.bad_samples = share;
        calmly(&scenario)
    };
    let run = with(&[3, 4, 50], 0.05);
    assert_eq!((&run.ending, run.faults().count()), (&Some(Ending::Finished), 4));
    assert_eq!(run.steps().map(|step| step.samples).sum::<usize>(), 3 * 65);
    assert!(
        run.events.iter().any(|it| matches!(it, Notice::Evaluated { samples: 36, skipped: 1, .. }))
    );

    let run = with(&[3, 4, 50, 60], 0.05);
    assert!(run.failure().contains("(3 allowed by limits.bad_samples)"));
    assert_eq!(Some(last_saved(&run) + 1), run.faults().last().unwrap().step);
    assert_eq!(with(&[3], 1e-9).ending, Some(Ending::Finished));
    assert!(with(&[3], 0.0).failure().contains("(0 allowed by limits.bad_samples)"));
}

#[test]
fn steps_that_are_twice_not_finite_are_skipped_within_their_budget() {
    let with = |non_finite_steps: Vec<u64>, allowed| {
        let mut scenario = Scenario { non_finite_steps, ..Scenario::plain(3) };
        scenario.schedule.limits.bad_steps = allowed;
        calmly(&scenario)
    };
    let run = with(vec![2, 15], 2);
    assert_eq!((&run.ending, run.faults().count()), (&Some(Ending::Finished), 4));
    assert_eq!(run.last.train_state.skipped_steps, [2, 15]);
    let evidence = run.saves.iter().filter(|(_, reason)| *reason == CheckpointReason::Fault);
    assert!(evidence.map(|(it, _)| it.state_digest.step).eq([1, 14]));

    let run = with(vec![2, 6, 9], 2);
    assert!(run.failure().contains("limits.bad_steps"));
    assert_eq!(last_saved(&run), 8);

    let run = with((3..15).collect(), 100);
    assert!(run.failure().contains("has diverged"));
    assert_eq!(run.last.train_state.skipped_steps.len(), BAD_STEPS_TOGETHER - 1);
}
