//! `trainer predict`.

use std::io::{IsTerminal, stdout};
use std::sync::Arc;

use serde_json::{Map, Value};
use trainer_base::destination::Destination;
use trainer_base::output::print_error;
use trainer_base::text::{printable, unused_name};
use trainer_base::{ConfigError, Fault, FaultKind};
use trainer_control::{Pass, Task};
use trainer_core::{Element, Elements, Mode, Tensor, with_elements};

use crate::args::{Format, PredictArgs};
use crate::exit::exit_status;
use crate::passes::Passes;
use crate::rows::Rows;
use crate::trained::Trained;

pub fn predict(args: &PredictArgs) -> Result<u8, ConfigError> {
    let trained = Arc::new(Trained::open(&args.inference, Mode::Predict)?);
    let (out, limit) = (args.out.as_deref(), trained.run_spec.limits.io);
    let destination = Destination::open(out, args.overwrite, limit)?;
    let extension = out.and_then(|path| Some(path.extension()?.to_ascii_lowercase()));
    let is_json =
        extension.is_some_and(|it| ["jsonl", "ndjson", "json"].iter().any(|end| it == *end));
    let format = args.format.unwrap_or(if is_json { Format::Jsonl } else { Format::Csv });

    let is_raw = args.raw || trained.run_spec.metrics.is_empty();
    let size = trained.length.min(trained.resolved.config.train.batching().micro_batch as u64);
    let by_sample =
        trained.outputs.iter().filter(|(_, it)| it.shape.first() == Some(&(size as usize)));
    let tensors = by_sample.filter(|_| is_raw).map(|(name, _)| name.clone()).collect();
    let passes = Passes {
        trained: trained.clone(),
        compute: args.inference.compute,
        task: Task::Predict { tensors },
    };

    let written = gather(&passes).and_then(|rows| {
        let is_for_terminal = out.is_none_or(|path| path == "-") && stdout().is_terminal();
        destination.fill(|out| rows.write(format, is_for_terminal, out))
    });
    if let (Ok(()), Some(out)) = (&written, out) {
        print_error(format_args!(
            "wrote {} rows to {}",
            trained.length,
            printable(&out.to_string_lossy())
        ));
    }
    Ok(exit_status(written))
}

fn gather(passes: &Passes) -> Result<Rows, Fault> {
    let cannot_keep = |why| Fault::new(FaultKind::Io, format_args!("cannot keep the rows: {why}"));
    let mut rows = Rows::new(passes.trained.run_spec.limits.io).map_err(cannot_keep)?;
    passes.run(|done, name| {
        let mut computed = 0..;
        for (index, fault) in done.samples {
            let mut row = Map::new();
            match fault {
                Some(fault) => {
                    add(&mut row, "sample", fault.sample.clone().into());
                    add(&mut row, "error", fault.message.clone().into());
                }
                None => {
                    add(&mut row, "sample", name(index)?.into());
                    add_results(&mut row, &done.pass, computed.next().unwrap_or_default());
                }
            }
            rows.push(&row).map_err(cannot_keep)?;
        }
        Ok(())
    })?;
    Ok(rows)
}

fn add(row: &mut Map<String, Value>, name: &str, value: Value) {
    row.insert(unused_name(name, |name| row.contains_key(name)), value);
}

fn add_results(row: &mut Map<String, Value>, pass: &Pass, nth: usize) {
    for record in pass.records.iter().filter_map(|records| records.get(nth)) {
        match serde_json::from_str(record).unwrap_or_else(|_| Value::from(&**record)) {
            Value::Object(record) => record.into_iter().for_each(|(name, it)| add(row, &name, it)),
            other => add(row, "prediction", other),
        }
    }
    for (name, tensor) in pass.observation.iter().flat_map(|seen| &seen.tensors) {
        add(row, name, row_of(tensor, nth));
    }
}

/// As nested lists, or a number if it has only one.
fn row_of(tensor: &Tensor, nth: usize) -> Value {
    let (shape, count) = (&tensor.shape[1..], tensor.count() / tensor.shape[0]);
    let places = nth * count..(nth + 1) * count;
    let mut values: Vec<Value> = match &tensor.elements {
        // By way of text, so that it has no more digits than a float32 needs.
        Elements::Float32(all) => {
            all[places].iter().map(|it| it.to_string().parse::<f64>().ok().into()).collect()
        }
        other => {
            with_elements!(other, all => all[places].iter().map(|it| (it.to_f64() as i64).into()).collect())
        }
    };
    if count == 1 {
        return values.remove(0);
    }
    for &size in shape.iter().skip(1).rev() {
        values = values.chunks(size.max(1)).map(Value::from).collect();
    }
    values.into()
}
