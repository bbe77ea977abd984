//! Checks a loss's gradient against finite differences, and that its totals add up over
//! micro-batches.

use trainer_base::{Fault, FaultKind};
use trainer_config::schema::Keys;
use trainer_core::graph::Node;
use trainer_core::op::Op;
use trainer_core::{Batch, Form, Key, LossValue, Mode, Objective, Term, find};
use trainer_executor::LossRunner;
use trainer_sandbox::Loss;

use super::harness::Harness;
use super::invariants::{Invariants, Probe};
use super::network::Network;
use super::report::{Check, CheckLog, CheckResult, Failure, require};
use super::table;

/// Of each output: this many elements whose gradient is largest, and as many drawn at random.
const ELEMENTS: usize = 8;
/// From one above float32's noise, to one that seldom straddles a kink.
const STEPS: [f32; 3] = [1.0 / 32.0, 1.0 / 256.0, 1.0 / 2048.0];
const MAGNIFICATION: f32 = 4.0;
const TOLERANCE: f64 = 0.01;

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let (data, fields) = harness.batches(&[3, 7])?;
    let Some(mut runner) = table::open(log, &harness.subject, keys, |it| {
        LossRunner::open(it, &data, harness.limits())
    }) else {
        return Ok(());
    };
    let mut network = Network::open(harness, &data, &fields[0])?;
    let [small, large] = [0, 1].map(|nth| network.run(Mode::Train, &fields[nth]));
    // Near 0 every margin is violated and nothing saturates, which hides half of many losses.
    let magnified = network
        .magnify(MAGNIFICATION)
        .ok()
        .and_then(|()| network.run(Mode::Train, &fields[0]).ok());
    let (small, large, learned) = (small?, large?, &network.learned);

    log.check(Check::Totals, || totals(&mut runner, &small, learned));
    if log.has_passed(Check::Totals) {
        log.check(Check::Gradient, || gradients(&mut runner, &small, magnified.as_ref(), learned));
        log.check(Check::Sums, || sums(&mut runner, &large));
    }

    let probes = [&small, &large].map(|batch| match runner.objective.form {
        Form::Graph => Probe::new(format!("`build` on {} samples", batch.size), |it: &mut Loss| {
            Ok(it.build(batch.types())?.into_graph())
        }),
        Form::Sandbox => {
            let title = format!("`compute` on {} samples", batch.size);
            Probe::new(title, |it: &mut Loss| it.compute(batch.clone(), true))
        }
    });
    let (open, probes) = (|| Ok(Loss::open(&harness.subject, &data)?.0), probes.into());
    Invariants { open: &open, memory: Loss::memory, save_restore: None, probes }.examine(log);
    Ok(())
}

fn total_names(Objective { terms, metrics, .. }: &Objective) -> Vec<String> {
    let of_terms = terms.iter().flat_map(|it| [&it.name, &it.per]);
    let mut names = Vec::new();
    for name in of_terms.chain(metrics.iter().flat_map(|it| [&it.name, &it.per])) {
        names.extend((!names.contains(name)).then(|| name.clone()));
    }
    names
}

fn total(value: &LossValue, name: &str) -> Result<f64, Failure> {
    let found = find(&value.totals, name).map_err(|error| error.at("its totals"))?;
    Ok(f64::from(*found))
}

fn totals(runner: &mut LossRunner, batch: &Batch, learned: &[String]) -> CheckResult {
    trainer_graph::check_objective(&runner.objective)?;
    let (value, names) =
        (runner.evaluate(batch.clone(), Key(0), learned)?, total_names(&runner.objective));
    let evaluated = runner.evaluate(batch.clone(), Key(0), &[])?;
    for name in &names {
        let (training, evaluating) = (total(&value, name)?, total(&evaluated, name)?);
        require!(training.is_finite(), "its total `{name}` is {training}");
        require!(
            (training - evaluating).abs() <= 1e-4 * training.abs(),
            "its total `{name}` is {training} with gradients, and {evaluating} without"
        );
    }
    Ok(format!("{} are finite", names.join(", ")))
}

fn gradients(
    runner: &mut LossRunner,
    batch: &Batch,
    magnified: Option<&Batch>,
    learned: &[String],
) -> CheckResult {
    if learned.is_empty() {
        return Err(Failure::Skip("the config's model has no output that trains"));
    }
    if runner.objective.form == Form::Graph {
        let graph = runner.loss.build(batch.types())?.into_graph();
        if graph
            .nodes
            .iter()
            .any(|it| matches!(it, Node::Operation(it) if it.op == Op::StopGradient))
        {
            return Err(Failure::Skip("its graph stops a gradient on purpose"));
        }
    }
    let value = runner.evaluate(batch.clone(), Key(0), learned)?;
    let mut tried = gradients_at(runner, batch, &value, learned)?;
    if let Some(magnified) = magnified
        && let Some(value) = unless_refused(runner.evaluate(magnified.clone(), Key(0), learned))?
        && value.totals.iter().all(|(_, total)| total.is_finite())
    {
        tried += gradients_at(runner, magnified, &value, learned)?;
    }
    if tried == 0 {
        return Err(Failure::Skip(
            "the gradient is too small to check in float32 against totals this large",
        ));
    }
    Ok(format!("it agrees with finite differences at {tried} elements"))
}

/// A loss may well refuse outputs that no model would give, such as a probability below 0.
fn unless_refused(value: Result<LossValue, Fault>) -> Result<Option<LossValue>, Fault> {
    value
        .map(Some)
        .or_else(|fault| if fault.kind == FaultKind::PluginError { Ok(None) } else { Err(fault) })
}

/// Gives the number of elements at which a wrong gradient would have shown.
fn gradients_at(
    runner: &mut LossRunner,
    batch: &Batch,
    value: &LossValue,
    learned: &[String],
) -> Result<usize, Failure> {
    let terms = runner.objective.terms.clone();
    for given in &value.gradients {
        let (term, output) = (&given.term, &given.output);
        require!(
            terms.iter().any(|it| it.name == *term),
            "it gave a gradient for `{term}`, which is not a term"
        );
        let [found, wanted] = [&given.tensor, batch.tensor(output)?].map(|it| it.tensor_type());
        require!(
            found == wanted,
            "the gradient for `{output}` is {found}, but the output is {wanted}"
        );
    }
    let mut tried = 0;
    for (term, output) in
        terms.iter().flat_map(|it| learned.iter().map(|output| (&it.name, output)))
    {
        // One that is left out is zero, and those of one name add up.
        let mut claimed = vec![0.0; batch.tensor(output)?.count()];
        for given in value.gradients.iter().filter(|it| it.term == *term && it.output == *output) {
            let parts = given.tensor.values::<f32>()?;
            claimed.iter_mut().zip(parts).for_each(|(sum, &part)| *sum += f64::from(part));
        }
        let mut check =
            GradCheck { runner, batch: batch.clone(), term, output, at: total(value, term)? };
        tried += check.compare(&claimed)?;
    }
    Ok(tried)
}

/// One term as a function of one output.
struct GradCheck<'a> {
    runner: &'a mut LossRunner,
    batch: Batch,
    term: &'a str,
    output: &'a str,
    /// The term's value where the output stands.
    at: f64,
}

impl GradCheck<'_> {
    fn compare(&mut self, claimed: &[f64]) -> Result<usize, Failure> {
        let (term, output) = (self.term, self.output);
        let is_finite = claimed.iter().all(|grad| grad.is_finite());
        require!(is_finite, "the gradient of `{term}` for `{output}` is not finite");
        let mut places: Vec<_> = (0..claimed.len()).collect();
        Key(0).stream().shuffle(&mut places);
        let drawn = places.iter().copied().take(ELEMENTS).collect();
        places.sort_by(|&one, &other| claimed[other].abs().total_cmp(&claimed[one].abs()));
        places.truncate(ELEMENTS);
        let largest = places.first().map_or(0.0, |&place| claimed[place].abs());
        let mut places = [places, drawn].concat();
        places.sort_unstable();
        places.dedup();

        // What rounding the total to float32 does to a difference over the longest step.
        let noise = 4.0 * f64::from(f32::EPSILON / STEPS[0]) * self.at.abs() + 1e-3 * largest;
        let mut telling = 0;
        for &place in &places {
            let (claim, estimates) = (claimed[place], self.estimates(place)?);
            let agrees = |found: &f64| (found - claim).abs() <= TOLERANCE * claim.abs() + noise;
            require!(
                estimates.iter().flatten().any(agrees),
                "for element {place} of `{output}`, it gives `{term}` a gradient of {claim:.2e}, \
                 and finite differences give {:.2e}",
                estimates[1][0]
            );
            telling += usize::from(claim.abs() > 10.0 * noise);
        }
        Ok(telling)
    }

    /// For each step, the central difference and both one-sided ones: beside a kink, one is right.
    fn estimates(&mut self, place: usize) -> Result<Vec<[f64; 3]>, Failure> {
        let here = self.batch.tensor(self.output)?.values::<f32>()?[place];
        let mut estimates = Vec::new();
        for step in STEPS.map(|step| step * here.abs().max(1.0)) {
            let (above, below) = (self.moved(place, here + step)?, self.moved(place, here - step)?);
            let [up, down] = [above - self.at, self.at - below].map(|it| it / f64::from(step));
            estimates.push([(up + down) / 2.0, up, down]);
        }
        self.batch.tensor_mut(self.output)?.values_mut()?[place] = here;
        Ok(estimates)
    }

    fn moved(&mut self, place: usize, to: f32) -> Result<f64, Failure> {
        self.batch.tensor_mut(self.output)?.values_mut()?[place] = to;
        let value = unless_refused(self.runner.evaluate(self.batch.clone(), Key(0), &[]))?;
        value.map_or(Ok(f64::NAN), |value| total(&value, self.term))
    }
}

fn sums(runner: &mut LossRunner, batch: &Batch) -> CheckResult {
    if runner.objective.coupled {
        return Err(Failure::Skip("it declares that it couples samples"));
    }
    if runner.objective.is_whole_batch() {
        return Err(Failure::Skip("it takes the whole batch"));
    }
    let whole = runner.evaluate(batch.clone(), Key(0), &[])?;
    let parts =
        [0..1, 1..4, 4..batch.size].map(|rows| runner.evaluate(batch.rows(rows), Key(0), &[]));
    let parts = parts.into_iter().collect::<Result<Vec<_>, _>>()?;
    for name in total_names(&runner.objective).into_iter().filter(|name| name != Term::SUM) {
        let each = parts.iter().map(|part| total(part, &name)).collect::<Result<Vec<_>, _>>()?;
        let (whole, sum) = (total(&whole, &name)?, each.iter().sum::<f64>());
        let scale: f64 = each.iter().map(|part| part.abs()).sum();
        require!(
            (whole - sum).abs() <= 1e-4 * scale + 1e-6,
            "`{name}` is {whole:.6} for {} samples, and {sum:.6} for the same in three parts",
            batch.size
        );
    }
    Ok(format!("{} samples give the totals of their parts", batch.size))
}
