//! Many jobs under many faults. `SEED=n` runs one seed alone.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use trainer_control::*;
use trainer_core::Key;

use super::chaos::{Chaos, INJECTED_FAULTS};
use super::oracle::Oracle;
use super::scenario::{Agents, Scenario};
use super::world::{Run, Turn, run};

const SEEDS: u64 = if cfg!(debug_assertions) { 1000 } else { 10_000 };
const JOBS: u64 = 100;
const MOST_SHOWN: usize = 5;

/// The job, with all that must not change its result picked by the seed.
fn staged(job: &Scenario, seed: u64) -> Scenario {
    let mut random = Key(seed).named("staging").stream();
    let has_agents = random.chance(0.3);
    let mut up_to = |most: usize| 1 + random.below(most as u64) as usize;
    let (ranks, agents) = if has_agents {
        let expected = up_to(3);
        let least = up_to(expected + 1) - 1;
        (up_to(2), Agents { expected, spare: 1, least, ranks_each: up_to(2) })
    } else {
        (up_to(5), Agents::default())
    };
    let saves = SavePolicy {
        every_steps: random.chance(0.5).then(|| 1 + random.below(5)),
        every: random.chance(0.2).then_some(Duration::from_millis(300)),
        best: random.chance(0.5).then(|| ("loss".into(), None)).into_iter().collect(),
        saved: None,
    };
    let irreplaceable = random.chance(0.15).then(|| random.below(ranks as u64) as usize);
    Scenario { ranks, agents, saves, irreplaceable, ..job.clone() }
}

fn sights(run: &Run) -> [(&'static str, bool); 22] {
    let says = |words| run.faults().any(|fault| fault.to_string().contains(words));
    [
        ("finished", run.ending == Some(Ending::Finished)),
        ("salvage", run.salvages > 0),
        ("rollback", run.has_rolled_back()),
        ("fewer ranks", says("fewer ranks")),
        ("bad sample", says("so it is skipped")),
        ("skipped step", says("the step is skipped")),
        ("divergence", says("bit for bit")),
        ("silence", says("limits.silence")),
        ("stall", says("limits.stall")),
        ("late start", says("limits.startup")),
        ("all-reduce timed out", says("did not reach")),
        ("out of tries", says("The same work has failed")),
        ("no rank left", says("no rank is left")),
        ("machine hung up", says("its connection was closed")),
        ("machine silent", says("its connection was quiet")),
        ("machine back before it was missed", says("it has joined again")),
        ("last rank gone with its machine", says("No rank is left")),
        ("vain wait for machines", says("too few machines")),
        ("step without a machine", run.turns.contains(&Turn::WentOnWithout)),
        ("step with a returned machine", run.turns.contains(&Turn::Returned)),
        ("step with a new machine", run.turns.contains(&Turn::Grew)),
        ("step after a hold", run.turns.contains(&Turn::WentOnAfterHold)),
    ]
}

#[test]
fn every_run_ends_with_the_state_of_the_fault_free_one() {
    let only = std::env::var("SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    let jobs = (0..JOBS).map(|nth| Scenario::varied(Key(nth).named("job")));
    let jobs: Vec<_> = jobs.map(|job| (Oracle::new(&job), job)).collect();
    let (mut seen, mut fired, mut unjudged) = (BTreeMap::new(), BTreeMap::new(), 0);
    let mut failed = 0;
    for seed in only.map_or(0..SEEDS, |seed| seed..seed + 1) {
        let (oracle, job) = &jobs[(seed % JOBS) as usize];
        let checked = catch_unwind(AssertUnwindSafe(|| {
            let run = run(
                &Scenario {
                    is_state_large: seed % 3 == 0,
                    is_sharded: seed % 7 < 2,
                    ..staged(job, seed)
                },
                Chaos::mixed(seed),
            );
            oracle.check(&run);
            run
        }));
        let Ok(run) = checked else {
            println!("SEED={seed} fails");
            failed += 1;
            if failed == MOST_SHOWN {
                break;
            }
            continue;
        };
        for (sight, is_seen) in sights(&run) {
            *seen.entry(sight).or_insert(0) += u64::from(is_seen);
        }
        run.host.chaos.fired.iter().for_each(|&kind| *fired.entry(kind).or_insert(0) += 1);
        unjudged += u64::from(run.ending.is_none());
    }
    // Or each fault-free run would print its faults on a failure.
    drop(jobs);
    println!("seen {seen:?}\nfired {fired:?}\nunjudged {unjudged}");
    assert_eq!(failed, 0);
    if only.is_none() {
        assert!(seen.values().all(|&runs| runs > 0) && fired.len() == INJECTED_FAULTS.len());
        assert!(seen["finished"] > SEEDS * 2 / 3 && unjudged < SEEDS / 20);
    }
}
