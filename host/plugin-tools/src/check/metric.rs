//! Checks that a metric makes a record of each sample, and gives the same values however the
//! records are split.

use trainer_base::Fault;
use trainer_config::schema::Keys;
use trainer_core::{Batch, Figure, Mode};
use trainer_sandbox::Metric;

use super::harness::Harness;
use super::invariants::{Invariants, Probe};
use super::network::Network;
use super::report::{Check, CheckLog, Failure, require};
use super::table;

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let (data, fields) = harness.batches(&[5, 59])?;
    let Some(mut metric) = table::open(log, &harness.subject, keys, |it| Metric::open(it, &data))
    else {
        return Ok(());
    };
    let mut network = Network::open(harness, &data, &fields[0])?;
    let batches = fields.iter().map(|fields| network.run(Mode::Evaluate, fields));
    let batches = batches.collect::<Result<Vec<_>, _>>()?;
    let Some(records) = log.obtain(Check::Records, || evaluate(&mut metric, &batches)) else {
        return Ok(());
    };

    let recordings = batches.iter().map(|batch| {
        let title = format!("`records` of {} samples", batch.size);
        Probe::divisible(title, batch.size, |it: &mut Metric, part| it.records(batch.rows(part)))
    });
    // Different sets of records, so that an accumulator that outlives `finish` shows in a mean as
    // well as in a count.
    let (early, late) = records.split_at(batches[0].size);
    let tallies = [early, late, &records].map(|records| {
        let title = format!("`finish` after {} records", records.len());
        Probe::new(title, |it| accumulate(it, records, records.len()))
            .or_else(|it| accumulate(it, records, 1))
    });
    let (open, probes) =
        (|| Metric::open(&harness.subject, &data), recordings.chain(tallies).collect());
    Invariants { open: &open, memory: Metric::memory, save_restore: None, probes }.examine(log);
    Ok(())
}

pub fn accumulate(
    metric: &mut Metric,
    records: &[String],
    each: usize,
) -> Result<Vec<Figure>, Fault> {
    records.chunks(each).try_for_each(|some| metric.fold(some))?;
    metric.finish()
}

fn evaluate(metric: &mut Metric, batches: &[Batch]) -> Result<(Vec<String>, String), Failure> {
    let mut records = Vec::new();
    for batch in batches {
        records.extend(metric.records(batch.clone())?);
    }
    for record in &records {
        let is_json = serde_json::from_str::<serde::de::IgnoredAny>(record).is_ok();
        require!(is_json, "a record is not JSON: {}", trainer_base::text::clipped(record.clone()));
    }
    let mut names = Vec::new();
    for Figure { name, value, .. } in accumulate(metric, &records, records.len())? {
        require!(value.is_finite(), "its metric `{name}` is {value}");
        require!(!names.contains(&name), "it gave two metrics named `{name}`");
        names.push(name);
    }
    let told = format!("{} give the metrics [{}]", records.len(), names.join(", "));
    Ok((records, told))
}
