//! The machine against scripted ranks and plugins, with time in the test's hands.

use std::collections::VecDeque;
use std::time::Duration;

use trainer_base::limits::ORDERS_AHEAD;
use trainer_base::{Fault, FaultKind, Limits};
use trainer_core::{
    Decision, Epoch, EpochPlan, Evaluation, Figure, Form, Key, Objective, Observation, Progress,
    Request,
};

use crate::*;

/// Reverses the dataset, and writes down what it is asked.
#[derive(Default)]
struct Script(Vec<String>);

impl Advisers for Script {
    fn prepare(&mut self, epoch: Epoch) -> Result<Request, Fault> {
        self.0.push(format!("prepare {}", epoch.number));
        Ok(Request::Begin(EpochPlan {
            observe: vec!["x".into()],
            ..EpochPlan::permutation(&epoch)
        }))
    }
    fn page(&mut self, epoch: Epoch, first: u64, count: usize) -> Result<Vec<u64>, Fault> {
        Ok((first..).take(count).map(|position| epoch.dataset_length - 1 - position).collect())
    }
    fn observe_samples(&mut self, observation: Observation) -> Result<(), Fault> {
        self.0.push(format!("saw {:?}", observation.indices));
        Ok(())
    }
    fn revise(&mut self, _: &[u8]) -> Result<u64, Fault> {
        unreachable!("the script never asks for a revision")
    }
    fn decide(&mut self, progress: Progress) -> Result<Decision, Fault> {
        self.0.push(format!("decide {} of {}", progress.step, progress.planned_steps));
        Ok(Decision::Rates(vec![0.1]))
    }
    fn observe_evaluation(&mut self, evaluation: Evaluation) -> Result<(), Fault> {
        self.0.push(format!("evaluated {}", evaluation.step));
        Ok(())
    }
    fn fold(&mut self, records: &[Vec<String>]) -> Result<(), Fault> {
        self.0.push(format!("fold {}", records[0].join(" ")));
        Ok(())
    }
    fn figures(&mut self) -> Result<Vec<Figure>, Fault> {
        Ok(Vec::new())
    }
    fn blame(&self, _: Adviser, how: String) -> Fault {
        Fault::new(FaultKind::Contract, how)
    }
}

/// Two epochs of 11 steps, cut short at step 20, with every rank ready.
fn machine(ranks: usize) -> Machine {
    let objective = Objective::new(Form::Graph).term("loss", 1.0, "count");
    let schedule = Schedule {
        key: Key(1),
        batching: Batching { batch: 15, micro_batch: 2 },
        epochs: Some(2),
        max_steps: Some(20),
        train_length: 153,
        eval_length: 17,
        eval_every_epochs: 1,
        eval_every_steps: 0,
        groups: 1,
        tally: Tally { objective, names: vec!["loss".into(), "count".into()] },
        limits: Limits::default(),
    };
    let mut machine = Machine::new(schedule, ranks);
    (0..ranks).for_each(|rank| machine.on_report(Duration::ZERO, rank, Report::Ready));
    machine
}

fn done(order: &Order) -> Report {
    let passes = order.work.micro_batches.iter().map(|micro| Pass {
        totals: vec![micro.indices.iter().sum::<u64>() as f32, micro.indices.len() as f32],
        records: vec![micro.indices.iter().map(u64::to_string).collect()],
        observation: Some(Observation { indices: micro.indices.clone(), tensors: Vec::new() }),
    });
    let outcome =
        Outcome { passes: passes.collect(), totals: vec![6.0, 3.0], ..Outcome::default() };
    Report::Done { generation: order.generation, number: order.number, outcome }
}

/// Runs to the end, with ranks finishing their orders in a sequence that the seed picks.
fn simulate(ranks: usize, seed: u64) -> (Vec<String>, Vec<Event>) {
    let (mut machine, mut script, mut random) =
        (machine(ranks), Script::default(), Key(seed).stream());
    let (mut queues, mut events) = (vec![VecDeque::new(); ranks], Vec::new());
    while events.last() != Some(&Event::Finished) {
        let rank = random.below(ranks as u64) as usize;
        if let Some(order) = queues[rank].pop_front() {
            machine.on_report(Duration::ZERO, rank, done(&order));
        }
        while let Some(action) = machine.poll(&mut script) {
            match action {
                Action::Send { rank, order } => queues[rank].push_back(order),
                Action::Record(event) => events.push(event),
                Action::Fail(fault) => panic!("{fault}"),
            }
        }
        assert!(queues.iter().all(|queue| queue.len() <= ORDERS_AHEAD));
    }
    (script.0, events)
}

#[test]
fn plugins_are_asked_the_same_things_at_any_rank_count_and_timing() {
    let (expected, _) = simulate(1, 0);
    for seed in 0..100 {
        assert_eq!(simulate(2 + seed as usize % 9, seed).0, expected, "seed {seed}");
    }
}

#[test]
fn each_sample_is_used_once_and_a_closing_evaluation_reaches_no_plugin() {
    let (calls, events) = simulate(3, 7);
    let starting = |word| calls.iter().filter_map(move |call| call.strip_prefix(word));
    let numbers = |text: &str| -> Vec<u64> {
        text.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok()).collect()
    };
    assert!(starting("saw ").flat_map(numbers).eq((0..153).rev()));
    assert!(starting("fold ").flat_map(numbers).eq((0..17).chain(0..17)));
    assert!(starting("evaluated ").eq(["11"]));

    let evaluations = events.iter().filter_map(|event| match event {
        Event::Evaluated { evaluation, samples } => {
            Some((evaluation.step, *samples, evaluation.figures[0].value))
        }
        _ => None,
    });
    assert!(evaluations.eq([(11, 17, 8.0), (20, 17, 8.0)]));
}

/// Lets time pass with the given ranks beating, and gives the fault that ends the run, if any.
fn pass_time(
    seconds: u64,
    beats: impl Fn(u64) -> Vec<(usize, Phase, u64)>,
) -> Option<(u64, Fault)> {
    let (mut machine, mut script) = (machine(2), Script::default());
    (0..seconds).find_map(|second| {
        let now = Duration::from_secs(second);
        for (rank, phase, progress) in beats(second) {
            machine.on_report(now, rank, Report::Heartbeat { phase, progress });
        }
        machine.on_time(now);
        std::iter::from_fn(|| machine.poll(&mut script)).find_map(|action| match action {
            Action::Fail(fault) => Some((second, fault)),
            _ => None,
        })
    })
}

#[test]
fn the_rank_that_waits_is_never_the_one_blamed() {
    let (second, fault) = pass_time(99, |_| vec![(0, Phase::Reducing, 1)]).unwrap();
    assert_eq!((second, fault.kind, fault.rank), (6, FaultKind::RankSilent, Some(1)));

    let stuck = |_| vec![(0, Phase::Reducing, 1), (1, Phase::Loading, 1)];
    let (second, fault) = pass_time(99, stuck).unwrap();
    assert_eq!(
        (second, fault.kind, fault.rank, fault.step),
        (61, FaultKind::RankStall, Some(1), Some(1))
    );
    assert!(fault.message.ends_with("it was loading"));
}

#[test]
fn slow_work_is_no_fault() {
    let slow = |second| vec![(0, Phase::Reducing, 1), (1, Phase::Computing, second / 50)];
    assert_eq!(pass_time(1000, slow), None);
}

#[test]
fn a_report_from_another_generation_commits_nothing_and_a_differing_one_is_a_fault() {
    let after = |change: fn(&mut u64, &mut Outcome)| {
        let (mut machine, mut script) = (machine(2), Script::default());
        let sent: Vec<_> = std::iter::from_fn(|| machine.poll(&mut script)).collect();
        for action in &sent[..2] {
            let Action::Send { rank, order } = action else { panic!("{action:?}") };
            let mut report = done(order);
            if let (1, Report::Done { generation, outcome, .. }) = (rank, &mut report) {
                change(generation, outcome);
            }
            machine.on_report(Duration::ZERO, *rank, report);
        }
        machine.poll(&mut script)
    };
    assert!(matches!(
        after(|_, _| ()),
        Some(Action::Record(Event::Step { step: 1, loss: 2.0, .. }))
    ));
    assert_eq!(after(|generation, _| *generation -= 1), None);
    let differing = after(|_, outcome| outcome.totals[0] += 1.0);
    assert!(matches!(differing, Some(Action::Fail(fault)) if fault.kind == FaultKind::Divergence));
}
