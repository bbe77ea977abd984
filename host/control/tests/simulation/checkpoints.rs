//! Which states are kept, and that no work is lost while a rank still holds it.

use trainer_control::*;

use super::chaos::{Chaos, InjectedFault};
use super::scenario::Scenario;
use super::world::run;

#[test]
fn an_evaluation_is_kept_if_it_beats_all_before_it() {
    for (metric, nth, sign, earlier) in
        [("loss", 0, -1.0, None), ("records", 1, 1.0, None), ("loss", 0, -1.0, Some(0.0))]
    {
        let mut scenario = Scenario::plain(2);
        scenario.schedule.eval_every_steps = 1;
        scenario.script.is_active = true;
        scenario.saves.best = vec![(metric.into(), earlier)];
        let run = run(&scenario, Chaos::calm(0));

        let (mut best, mut expected) = (earlier, Vec::new());
        for event in &run.events {
            let Notice::Evaluated { evaluation, .. } = event else { continue };
            let value = evaluation.figures[nth].value;
            if best.is_none_or(|best| sign * value > sign * best) {
                best = Some(value);
                expected.push((
                    evaluation.step,
                    CheckpointReason::Best { metric: metric.into(), value },
                ));
            }
        }
        assert!(earlier.is_some() || (2..15).contains(&expected.len()));
        expected.push((15, CheckpointReason::Latest));
        let saves = run.saves.iter().map(|(it, reason)| (it.state_digest.step, reason.clone()));
        assert_eq!(saves.collect::<Vec<_>>(), expected);
    }
}

#[test]
fn the_loss_of_one_rank_of_several_undoes_no_step() {
    let kinds = [
        InjectedFault::Crash,
        InjectedFault::FreezeForGood,
        InjectedFault::Stuck,
        InjectedFault::Delay,
    ];
    for seed in 0..500 {
        let run = run(&Scenario::plain(2 + seed as usize % 4), Chaos::of(seed, &kinds, 1));
        assert!(run.steps().map(|step| step.step).eq(1..=15), "seed {seed}");
        assert!(!run.has_rolled_back() && run.faults().count() <= 1, "seed {seed}");
    }
}
