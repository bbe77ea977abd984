//! What a step and a recovery cost at 1,024 ranks. `--nocapture` shows the measurements.

use trainer_base::FaultKind;
use trainer_base::limits::{ORDERS_AHEAD, RANKS};
use trainer_control::*;

use super::chaos::Chaos;
use super::meter::{Call, Generation, Meter, Round};
use super::oracle::Oracle;
use super::scenario::{Agents, PlannedFault, Scenario};
use super::world::{Run, run};

const RANKS_EACH: usize = 8;
const STEPS: u64 = 24;

/// A micro-batch for each rank, and the fault-free one-rank result at the end.
fn metered(ranks: usize, planned_faults: &[(u64, PlannedFault)]) -> Run {
    let mut job = Scenario::plain(RANKS_EACH);
    job.schedule.batching = Batching { batch: ranks, micro_batch: 1 };
    (job.train_length, job.length.epochs) = (STEPS * ranks as u64, Some(1));
    let expected = ranks / RANKS_EACH - 1;
    let agents = Agents { expected, ranks_each: RANKS_EACH, ..Agents::default() };
    let planned_faults = planned_faults.iter().copied().collect();
    let run =
        run(&Scenario { agents, planned_faults, is_metered: true, ..job.clone() }, Chaos::calm(0));
    assert_eq!(run.ending, Some(Ending::Finished));
    Oracle::new(&job).check(&run);
    assert!(!run.has_rolled_back());
    let last = run.steps().last().unwrap();
    assert!(last.computed.iter().copied().eq((0..ranks).map(|rank| (rank, 1))));
    run
}

fn meter(run: &Run) -> &Meter {
    run.meter.as_ref().unwrap()
}

/// Those after the first. The halt that ends the run leads to none.
fn later_generations(run: &Run) -> Vec<&Generation> {
    meter(run).generations.values().filter(|it| it.join.sent > 0).skip(1).collect()
}

/// Checks and prints generations that each follow the loss or the coming of ranks.
fn account_for(title: &str, generations: &[&Generation]) {
    let (mut trips, mut messages, mut bytes) = (0, 0, 0);
    for Generation { halt, hand_over, join, .. } in generations {
        assert_eq!(halt.answered, halt.sent);
        assert!(hand_over.sent <= 1 && hand_over.answered == hand_over.sent);
        // The next halt may cut a join short.
        assert!(join.answered <= join.sent);
        for round in [halt, hand_over, join] {
            trips += usize::from(round.sent > 0);
            (messages, bytes) = (messages + round.sent + round.answered, bytes + round.bytes);
        }
    }
    let last = generations.last().unwrap();
    assert_eq!(last.join.answered, last.join.sent);
    let count = generations.len();
    println!(
        "{title}: {count} generations, {trips} round trips, {messages} messages, {bytes} bytes of commands"
    );
    println!("  states restored: {}", generations.iter().map(|it| it.restores).sum::<usize>());
}

/// Orders that a halt cut short.
fn account_for_dropped_orders(run: &Run) {
    let (mut orders, mut bytes) = (0, 0);
    for generation in meter(run).generations.values() {
        let rounds = generation.orders.values().map(|(_, round)| round);
        let dropped: Vec<&Round> = rounds.filter(|it| it.answered < it.sent).collect();
        assert!(dropped.len() <= ORDERS_AHEAD);
        orders += dropped.iter().map(|it| it.sent).sum::<usize>();
        bytes += dropped.iter().map(|it| it.bytes).sum::<usize>();
    }
    println!("  orders cut short in all: {orders}, of {bytes} bytes");
}

#[test]
fn a_fault_free_step_takes_one_order_and_one_report_per_rank() {
    for ranks in [64, 256, RANKS] {
        let run = metered(ranks, &[]);
        assert!(later_generations(&run).is_empty() && run.faults().count() == 0);
        let Meter { generations, calls, .. } = meter(&run);
        let orders = generations.values().flat_map(|it| it.orders.values());
        let steps: Vec<_> = orders.filter_map(|&(step, round)| step.and(Some(round))).collect();
        assert_eq!(steps.len() as u64, STEPS);
        assert!(steps.iter().all(|it| (it.sent, it.answered) == (ranks, ranks)));

        let Round { sent, answered, bytes } = *steps.last().unwrap();
        println!(
            "{ranks} ranks, a step: {sent} orders of {bytes} bytes in all, {answered} reports"
        );
        let [reports, polls] = [Call::OnReport, Call::Poll].map(|it| calls[&it].1 / STEPS as u32);
        let (ticks, checking) = calls[&Call::OnTime];
        println!(
            "  on_report {reports:.1?} and poll {polls:.1?} a step, on_time {:.1?} a call",
            checking / ticks
        );
    }
}

#[test]
fn a_killed_rank_takes_a_generation_without_it_and_one_with_its_replacement() {
    let run = metered(RANKS, &[(4, PlannedFault::KillRank(500))]);
    assert!(run.faults().map(|it| (it.kind, it.rank)).eq([(FaultKind::RankExit, Some(500))]));
    let generations = later_generations(&run);
    let sizes: Vec<_> = generations.iter().map(|it| (it.halt.sent, it.join.sent)).collect();
    assert_eq!(sizes, [(RANKS - 1, RANKS - 1), (RANKS - 1, RANKS)]);
    assert_eq!(generations[1].restores, 1);
    account_for("a rank is killed", &generations[..1]);
    account_for("its replacement joins", &generations[1..]);
    account_for_dropped_orders(&run);
}

#[test]
fn a_lost_machine_takes_one_generation_and_its_return_at_most_one_for_each_of_its_ranks() {
    let run = metered(
        RANKS,
        &[(4, PlannedFault::KillMachine(60)), (10, PlannedFault::ReturnMachine(60))],
    );
    assert!(run.faults().map(|it| (it.kind, it.rank)).eq([(FaultKind::NodeLost, None)]));
    let generations = later_generations(&run);
    let (loss, comeback) = generations.split_first().unwrap();
    assert_eq!((loss.halt.sent, loss.join.sent), (RANKS - RANKS_EACH, RANKS - RANKS_EACH));
    for pair in generations.windows(2) {
        assert!(pair[1].halt.sent == pair[0].join.sent && pair[1].join.sent > pair[0].join.sent);
    }
    assert_eq!(comeback.last().unwrap().join.sent, RANKS);
    assert_eq!(comeback.iter().map(|it| it.restores).sum::<usize>(), RANKS_EACH);
    account_for("a machine is lost", &[loss]);
    account_for("it returns", comeback);
    account_for_dropped_orders(&run);
}

#[test]
fn a_large_state_is_copied_only_beside_a_later_step_of_the_survivors() {
    let planned_faults = [(4, PlannedFault::KillRank(1))].into();
    let scenario =
        Scenario { planned_faults, is_metered: true, is_state_large: true, ..Scenario::plain(3) };
    let run = run(&scenario, Chaos::calm(0));
    let [without, with] = later_generations(&run)[..] else { panic!("it takes two generations") };
    assert_eq!([without.hand_over.sent, without.restores, without.join.sent], [0, 0, 2]);
    assert!(without.orders.values().any(|(step, round)| step.is_some() && round.answered == 2));
    assert_eq!([with.hand_over.sent, with.restores, with.join.sent], [0, 1, 3]);
    let mut shared =
        run.steps().skip(4).filter(|it| it.computed.len() == 3).map(|it| it.computed[1].1);
    assert!(shared.next() == Some(0) && shared.next() > Some(0));
}

#[test]
fn a_sharded_run_rolls_back_for_a_lost_rank_and_not_for_a_bad_sample() {
    let job = Scenario { bad_samples: vec![(TRAINING_SET, 7)], ..Scenario::plain(3) };
    for planned_faults in [vec![], vec![(4, PlannedFault::KillRank(1))]] {
        let scenario =
            Scenario { planned_faults: planned_faults.into(), is_sharded: true, ..job.clone() };
        let run = run(&scenario, Chaos::calm(0));
        Oracle::new(&job).check(&run);
        assert_eq!(run.has_rolled_back(), !scenario.planned_faults.is_empty());
        assert!(run.steps().all(|it| it.computed.len() == 3));
    }
}
