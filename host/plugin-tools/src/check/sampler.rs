//! Checks a sampler's indices through the config's run, and says what its epochs are like.

use std::collections::HashSet;

use trainer_base::Fault;
use trainer_base::limits::SAMPLER_PAGE;
use trainer_config::schema::Keys;
use trainer_core::Observation;
use trainer_executor::StatefulCall;
use trainer_sandbox::Sampler;

use super::probe::{Probe, silence};
use super::report::{Check, CheckLog};
use super::stateful::Stateful;
use super::table;
use crate::epochs::{Epochs, POSITIONS, sampler_in};
use crate::failure::Failure;
use crate::harness::Harness;

/// A run may be lengthened, so at least this many are tried. The first two are read whole.
const LEAST_EPOCHS: u64 = 4;
/// Each epoch's calls are kept, so even with time to spare a run is cut here.
const MOST_EPOCHS: u64 = 100_000;

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let (binding, data) = sampler_in(harness)?;
    let Some(sampler) = table::open(log, &binding, keys, |it| Sampler::open(it, &data)) else {
        return Ok(());
    };
    let mut epochs = Epochs::new(harness, sampler, harness.seed())?;
    let Some(orders) = log.obtain(Check::Indices, || follow(harness, &mut epochs)) else {
        return Ok(());
    };

    let open = || Sampler::open(&binding, &data);
    let runs = vec![epochs.calls.into_iter().filter_map(probe).collect()];
    let (memory, save, restore) = (Sampler::memory, Sampler::save, Sampler::restore);
    Stateful { open: &open, memory, save, restore, runs }.examine(log);

    let [first, second] = orders.each_ref().map(HashSet::<_>::from_iter);
    let coverage = format!(
        "the first epoch's {} positions take {} of the {} samples, and two epochs take {}",
        orders[0].len(),
        first.len(),
        data.length,
        first.union(&second).count()
    );
    log.note("coverage", coverage, Vec::new());
    let _quiet = silence();
    let mut reseeded = Epochs::new(harness, open()?, harness.seed().at(1))?;
    if let Ok((_, other)) = reseeded.run(0, SAMPLER_PAGE as u64) {
        let [by_epoch, by_seed] = [orders[0] == orders[1], orders[0].starts_with(&other)]
            .map(|is_same| if is_same { "does not change" } else { "changes" });
        let order = format!("its order {by_epoch} with the epoch, and {by_seed} with the seed");
        log.note("shuffling", order, Vec::new());
    }
    Ok(())
}

/// Gives the first two epochs' indices.
fn follow(harness: &Harness, epochs: &mut Epochs) -> Result<([Vec<u64>; 2], String), Failure> {
    let (train, has_time) = (&harness.resolved.config.train, harness.timer());
    let (mut orders, mut lengths) = (<[Vec<u64>; 2]>::default(), Vec::new());
    let (mut steps, mut number, mut are_distinct) = (0, 0, true);
    let is_over = |steps, number| train.length().is_reached(steps, number);
    while number < LEAST_EPOCHS || !is_over(steps, number) && number < MOST_EPOCHS && has_time() {
        // Of a long epoch only the ends are read, so that there is time for the late ones.
        let is_whole = number < 2 || harness.patience.is_none();
        let (plan, order) = match epochs
            .run(number, if is_whole { POSITIONS } else { SAMPLER_PAGE as u64 })
        {
            // It need not go on past the end of the config's run.
            Err(Failure::Fault(_) | Failure::Wrong(_)) if is_over(steps, number) => {
                let begun = |call: &StatefulCall| matches!(call, StatefulCall::Prepare(it) if it.number == number);
                let kept = epochs.calls.iter().position(begun).unwrap_or(epochs.calls.len());
                epochs.calls.truncate(kept);
                break;
            }
            other => other?,
        };
        if let Some(kept) = orders.get_mut(number as usize) {
            *kept = order;
        }
        lengths.push(plan.length);
        steps = plan.length.div_ceil(train.batch as u64).saturating_add(steps);
        (number, are_distinct) = (number + 1, are_distinct && plan.distinct);
    }
    let [least, most] = [lengths.iter().min(), lengths.iter().max()].map(|it| it.unwrap_or(&0));
    let distinct = if are_distinct { ", and distinct" } else { "" };
    let sizes = if least == most { most.to_string() } else { format!("{least} to {most}") };
    let rest = if is_over(steps, number) { "" } else { "; --all tries the later ones" };
    Ok((orders, format!("in range{distinct}, in {number} epochs of {sizes}{rest}")))
}

fn probe(call: StatefulCall) -> Option<Probe<'static, Sampler>> {
    Some(match call {
        StatefulCall::Prepare(epoch) => {
            let title = format!("`prepare` for epoch {}", epoch.number);
            Probe::new(title, move |it: &mut Sampler| it.prepare(epoch))
        }
        StatefulCall::Page(epoch, first, count) => {
            let title =
                format!("`index` at {count} positions from {first} in epoch {}", epoch.number);
            Probe::divisible(title, count, move |it: &mut Sampler, part| {
                it.page(epoch, first + part.start as u64, part.len())
            })
        }
        StatefulCall::ObserveSamples(seen) => {
            let title = format!("`observe` of {} samples", seen.indices.len());
            Probe::new(title, move |it: &mut Sampler| it.observe(Observation::clone(&seen)))
        }
        _ => return None,
    })
}
