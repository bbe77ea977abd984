//! What must hold of any run, given the same job on one rank with no fault.

use std::collections::BTreeMap;

use trainer_base::Fault;
use trainer_base::limits::{FRUITLESS_RECOVERIES, TRIES};
use trainer_control::*;

use super::chaos::{Chaos, InjectedFault};
use super::scenario::Scenario;
use super::script::epoch_length;
use super::world::{Run, run};

pub struct Oracle {
    calm: Run,
    /// By step.
    states: Vec<Snapshot>,
    history: BTreeMap<(u64, bool), Notice>,
}

impl Oracle {
    pub fn new(scenario: &Scenario) -> Self {
        let saves = SavePolicy { every_steps: Some(1), ..SavePolicy::default() };
        let calm = run(&Scenario { ranks: 1, saves, ..scenario.clone() }, Chaos::calm(0));
        let mut states = vec![scenario.start()];
        states.extend(calm.saves.iter().map(|(snapshot, _)| snapshot.clone()));
        states.dedup_by_key(|snapshot| snapshot.state_digest.step);
        Self { states, history: history(&calm), calm }
    }

    pub fn check(&self, run: &Run) {
        for (snapshot, _) in &run.saves {
            self.check_state(snapshot);
        }
        let Some(ending) = &run.ending else { return };
        self.check_state(&run.last);
        let (history, last) = (history(run), run.last.state_digest.step);
        match (ending, self.calm.ending.as_ref().unwrap()) {
            (Ending::Failed(fault), _) if has_run_out_of_tries(run, fault) => {
                let agrees = |(at, event)| self.history.get(at) == Some(event);
                assert!(history.range(..(last, true)).all(agrees));
                return;
            }
            (Ending::Failed(found), Ending::Failed(calm)) => {
                assert_eq!(
                    (found.kind, found.step, &found.notes),
                    (calm.kind, calm.step, &calm.notes)
                );
            }
            (found, calm) => assert_eq!(found, calm),
        }
        assert_eq!(last, self.calm.last.state_digest.step);
        assert_eq!(history, self.history);
        check_samples(run);
        self.check_checkpoints(run);
    }

    fn check_state(&self, snapshot: &Snapshot) {
        let calm = &self.states[snapshot.state_digest.step as usize];
        assert_eq!(snapshot.state_digest, calm.state_digest, "a step has two states");
        assert_eq!(snapshot.train_state, calm.train_state);
    }

    fn check_checkpoints(&self, run: &Run) {
        let saved = |step, wanted: &CheckpointReason| {
            run.saves.iter().any(|(it, reason)| it.state_digest.step == step && reason == wanted)
        };
        let (policy, last) = (&run.host.scenario.saves, run.last.state_digest.step);
        let is_due = |step: u64| policy.every_steps.is_some_and(|it| step.is_multiple_of(it));
        for step in (1..=last).filter(|&step| step == last || is_due(step)) {
            assert!(saved(step, &CheckpointReason::Latest), "step {step} was not saved");
        }
        let losses = self.history.values().filter_map(|event| match event {
            Notice::Evaluated { evaluation, .. } => {
                Some((evaluation.step, evaluation.figures[0].value))
            }
            _ => None,
        });
        let best = losses.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| !policy.best.is_empty());
        if let Some((step, value)) = best {
            assert!(
                saved(step, &CheckpointReason::Best { metric: "loss".into(), value }),
                "no best at {step}"
            );
        }
    }
}

/// The last notice of each step and each evaluation, less what depends on the ranks.
fn history(run: &Run) -> BTreeMap<(u64, bool), Notice> {
    let entries = run.events.iter().filter_map(|event| match event {
        Notice::Step(step) => {
            let loss = if step.skipped { 0.0 } else { step.loss };
            let step = Step { computed: Vec::new(), loss, gradient_norm: 0.0, ..step.clone() };
            Some(((step.step, false), Notice::Step(step)))
        }
        Notice::Evaluated { evaluation, .. } => Some(((evaluation.step, true), event.clone())),
        _ => None,
    });
    entries.fold(BTreeMap::new(), |mut history, (at, event)| {
        history.insert(at, event);
        history
    })
}

fn check_samples(run: &Run) {
    let (scenario, train_state) = (&run.host.scenario, &run.last.train_state);
    let mut first = 1;
    for (&steps, epoch) in train_state.history.steps_in_epochs.iter().zip(0..) {
        let taken: Vec<_> = run
            .host
            .used
            .range(first..first + steps)
            .filter(|it| *it.0 <= train_state.cursor.step)
            .collect();
        assert!(taken.iter().all(|(_, (of, _))| *of == epoch));
        let mut used: Vec<_> =
            taken.iter().flat_map(|(_, (_, indices))| indices).copied().collect();
        used.sort_unstable();
        assert!(used.is_sorted_by(|a, b| a < b), "a sample is used twice in epoch {epoch}");
        if taken.len() as u64 == steps {
            let all = 0..epoch_length(scenario.train_length, scenario.script.is_active, epoch);
            let good = all.filter(|&index| !scenario.bad_samples.contains(&(TRAINING_SET, index)));
            assert!(good.eq(used), "a sample is lost in epoch {epoch}");
        }
        first += steps;
    }
}

/// Whether the fault names a limit on retries. If so, the record must bear it out.
fn has_run_out_of_tries(run: &Run, fault: &Fault) -> bool {
    let (mut at, mut alike, mut lost) = (0, BTreeMap::new(), vec![0; run.host.scenario.ranks]);
    let mut last_place = 0;
    for event in &run.events {
        match event {
            Notice::Step(Step { step, .. }) | Notice::RolledBack { step } => at = *step,
            Notice::Joined { rank } if *rank < lost.len() => lost[*rank] = 0,
            Notice::Fault { fault: met, failed_work, ends_run } => {
                last_place =
                    met.step.or(failed_work.as_ref().map(|it| it.steps_before)).unwrap_or(at);
                *alike.entry(last_place).or_insert(0) += usize::from(met.kind == fault.kind);
                let is_given_up = met.notes.iter().any(|it| it.contains("times on the same work"));
                let tries = if is_given_up { TRIES } else { 1 };
                met.rank
                    .and_then(|rank| lost.get_mut(rank))
                    .into_iter()
                    .for_each(|it| *it += tries);
                if *ends_run && met == fault {
                    break;
                }
            }
            _ => {}
        }
    }
    let flips = run.host.chaos.fired.iter().filter(|&&kind| kind == InjectedFault::Flip).count();
    // Only the coordinator's own ranks cannot go with their machine.
    let has_no_rank = lost.iter().all(|&it| it >= TRIES);
    let limits = [
        ("The same work has failed", alike[&last_place] >= TRIES),
        ("no rank is left", has_no_rank),
        ("No rank is left", has_no_rank),
        ("suspect the hardware", flips >= TRIES),
        ("made no progress through", run.faults().count() >= FRUITLESS_RECOVERIES),
    ];
    let named = limits.iter().find(|(words, _)| fault.notes.iter().any(|it| it.contains(words)));
    named.inspect(|(_, is_reached)| assert!(is_reached, "it gave up early: {fault}")).is_some()
}
