//! Holds a loss's gradient to finite differences: near 0, for every class, and at large scores.

use trainer_core::graph::Node;
use trainer_core::op::Op;
use trainer_core::{Batch, Field, Form, Key, LossValue};

use super::runner::{Runner, total};
use crate::batches::{numbers, rewrite};
use crate::check::report::CheckResult;
use crate::check::targets::{Targets, target_of};
use crate::failure::{Failure, require, unless_refused};

/// Of each output: the elements whose gradient is largest, and those that are drawn at random.
const LARGEST: usize = 8;
const DRAWN: usize = 32;
/// From one above float32's noise, to one that seldom straddles a kink.
const STEPS: [f32; 3] = [1.0 / 32.0, 1.0 / 256.0, 1.0 / 2048.0];
const TOLERANCE: f64 = 0.01;
/// The largest score, in turn. `exp` overflows float32 at 89, and float64 at 710.
const PEAKS: [f64; 5] = [8.0, 32.0, 128.0, 512.0, 2048.0];
/// Finite differences are too coarse beyond this one.
const LAST_DIFFERENCED: f64 = 128.0;
/// A loss that has reached this grows exponentially, as Poisson's does, so it has a right to overflow.
const EXPONENTIAL: f64 = 1e8;

/// `batches` are as a model gives them. The first is also tried with each class as its target.
pub fn check(
    runner: &mut Runner,
    batches: &[&Batch],
    targets: Option<Targets>,
    has_time: impl Fn() -> bool,
) -> CheckResult {
    if runner.learned.is_empty() {
        return Err(Failure::Skip("the config's model has no output that trains"));
    }
    let is_graph = runner.objective().form == Form::Graph;
    let stops = |it: &Node| matches!(it, Node::Operation(it) if it.op == Op::StopGradient);
    let is_stopped =
        is_graph && runner.inner.loss.build(batches[0].types())?.graph().nodes.iter().any(stops);

    let (mut tried, mut moves) = (0, false);
    for (nth, batch) in batches.iter().enumerate() {
        let value = match runner.differentiated(batch) {
            // It may well refuse, or overflow on, outputs that a model with larger weights gives.
            Err(_) if nth > 0 => continue,
            value => value?,
        };
        moves |= value.gradients.iter().any(|it| numbers(&it.tensor).iter().any(|&it| it != 0.0));
        if !is_stopped {
            tried += compare(runner, batch, &value, 0.0, &|_| false)?;
        }
    }
    let labels = target_of(batches[0]);
    if !moves && !labels.is_empty() && labels.iter().all(|&it| it == Field::NO_CLASS as f64) {
        return Err(Failure::Skip("no sample with a target was found"));
    }
    require!(moves, "its gradient is 0 everywhere, so nothing would be learnt");
    if is_stopped {
        return Err(Failure::Skip("its graph stops a gradient on purpose"));
    }

    let mut of_classes = String::new();
    // The host differentiates a graph alike for all classes.
    if let Some(targets) = targets.filter(|_| !is_graph) {
        let (count, mut done) = (target_of(batches[0]).len(), 0);
        // A loss that couples samples may need two of a class.
        let together = if runner.couples() { 2 } else { 1 };
        while done < targets.classes && (done == 0 || has_time()) {
            let batch = targets.relabelled(batches[0], |place| done + place / together);
            let (labels, end) = (target_of(&batch), done + count.div_ceil(together).min(DRAWN));
            // For each of these classes: its score where it is the target, and at the next place.
            let is_wanted = |element: usize| {
                let place = targets.place_of(element);
                let is_target = |at: usize| targets.class_of(element) == Some(labels[at] as usize);
                place < DRAWN * together
                    && (is_target(place) || is_target((place + together) % count))
            };
            let case = |it: Failure| it.when(format_args!("with targets from class {done} on"));
            let value = runner.differentiated(&batch).map_err(case)?;
            tried += compare(runner, &batch, &value, 0.0, &is_wanted).map_err(case)?;
            done = end.min(targets.classes);
        }
        of_classes = format!(", for {done} of {} classes", targets.classes);
    }
    match tried {
        0 => Err(Failure::Skip(
            "the gradient is too small to check in float32 against totals this large",
        )),
        _ => Ok(format!("it agrees with finite differences at {tried} elements{of_classes}")),
    }
}

/// `unbounded` are the outputs that training can make as large as it likes.
pub fn at_large_scores(
    runner: &mut Runner,
    batch: &Batch,
    unbounded: &[String],
    is_right: bool,
) -> CheckResult {
    if unbounded.is_empty() {
        return Err(Failure::Skip("the config's model has no output that grows without bound"));
    }
    let (mut reached, mut before) = (0.0, 0.0);
    for peak in PEAKS {
        let mut scaled = batch.clone();
        for name in unbounded {
            let output = scaled.tensor_mut(name)?;
            let largest =
                numbers(output).into_iter().map(f64::abs).fold(f64::MIN_POSITIVE, f64::max);
            rewrite(output, |_, was| was / largest * peak);
        }
        let case = |failure: Failure| failure.when(format_args!("with scores up to {peak}"));
        let value = match runner.differentiated(&scaled) {
            Err(_) if before > EXPONENTIAL => break,
            value => value.map_err(case)?,
        };
        if is_right && runner.objective().form == Form::Sandbox && peak <= LAST_DIFFERENCED {
            compare(runner, &scaled, &value, TOLERANCE, &|_| false).map_err(case)?;
        }
        before = value.totals.iter().map(|(_, total)| f64::from(total.abs())).fold(0.0, f64::max);
        reached = peak;
    }
    if before <= EXPONENTIAL {
        // Every `exp` underflows, unless the largest score is subtracted.
        let mut sunk = batch.clone();
        for name in unbounded {
            rewrite(sunk.tensor_mut(name)?, |_, was| was - reached);
        }
        let case = |failure: Failure| failure.when(format_args!("with all scores near -{reached}"));
        runner.differentiated(&sunk).map_err(case)?;
    }
    Ok(format!("totals and gradients hold for scores up to {reached}"))
}

/// The gradient of a term for an output. One that is left out is zero, and those of one name add up.
pub fn claimed(value: &LossValue, (term, output): (&str, &str), count: usize) -> Vec<f64> {
    let mut sum = vec![0.0; count];
    for given in value.gradients.iter().filter(|it| it.term == term && it.output == output) {
        sum.iter_mut().zip(numbers(&given.tensor)).for_each(|(sum, part)| *sum += part);
    }
    sum
}

/// Gives the number of elements at which a wrong gradient would have shown. `slack` is a share of
/// the largest gradient, and `is_wanted` picks more elements of `output`.
fn compare(
    runner: &mut Runner,
    batch: &Batch,
    value: &LossValue,
    slack: f64,
    is_wanted: &dyn Fn(usize) -> bool,
) -> Result<usize, Failure> {
    let (terms, learned, mut telling) =
        (runner.objective().terms.clone(), runner.learned.clone(), 0);
    for (term, output) in
        terms.iter().flat_map(|it| learned.iter().map(|output| (&it.name, output)))
    {
        let claimed = claimed(value, (term, output), batch.tensor(output)?.count());
        let mut places: Vec<_> = (0..claimed.len()).collect();
        Key(0).stream().shuffle(&mut places);
        let drawn = places.iter().copied().take(DRAWN).collect();
        let wanted =
            places.iter().copied().filter(|&it| output == "output" && is_wanted(it)).collect();
        places.sort_by(|&one, &other| claimed[other].abs().total_cmp(&claimed[one].abs()));
        places.truncate(LARGEST);
        let largest = places.first().map_or(0.0, |&place| claimed[place].abs());
        let mut places = [places, drawn, wanted].concat();
        places.sort_unstable();
        places.dedup();

        let at = total(value, term)?;
        // What rounding the total to float32 does to a difference over the longest step.
        let noise = 4.0 * f64::from(f32::EPSILON / STEPS[0]) * at.abs() + (1e-3 + slack) * largest;
        let mut function = Term { runner, batch: batch.clone(), term, output, at };
        for place in places {
            let claim = claimed[place];
            let agrees = |found: f64| (found - claim).abs() <= TOLERANCE * claim.abs() + noise;
            if let Some(found) = function.other_slope(place, agrees)? {
                return Err(Failure::Wrong(format!(
                    "for element {place} of `{output}`, it gives `{term}` a gradient of {claim:.2e}, \
                     and finite differences give {found:.2e}"
                )));
            }
            telling += usize::from(claim.abs() > 10.0 * noise);
        }
    }
    Ok(telling)
}

/// One term as a function of one output.
struct Term<'a> {
    runner: &'a mut Runner,
    batch: Batch,
    term: &'a str,
    output: &'a str,
    /// The term's value where the output stands.
    at: f64,
}

impl Term<'_> {
    /// The slope along one element, unless some estimate of it `agrees`. For each step there is the
    /// central difference and both one-sided ones: beside a kink, one is right.
    fn other_slope(
        &mut self,
        place: usize,
        agrees: impl Fn(f64) -> bool,
    ) -> Result<Option<f64>, Failure> {
        let (here, mut central) =
            (self.batch.tensor(self.output)?.values::<f32>()?[place], Vec::new());
        for step in STEPS.map(|step| step * here.abs().max(1.0)) {
            let (above, below) = (self.moved(place, here + step)?, self.moved(place, here - step)?);
            let [up, down] = [above - self.at, self.at - below].map(|it| it / f64::from(step));
            if [(up + down) / 2.0, up, down].into_iter().any(&agrees) {
                return Ok(None);
            }
            central.push((up + down) / 2.0);
        }
        Ok(Some(central[1]))
    }

    fn moved(&mut self, place: usize, to: f32) -> Result<f64, Failure> {
        let here =
            std::mem::replace(&mut self.batch.tensor_mut(self.output)?.values_mut()?[place], to);
        // It may well refuse outputs that no model would give, such as a probability below 0.
        let value = unless_refused(self.runner.value(&self.batch))?;
        self.batch.tensor_mut(self.output)?.values_mut()?[place] = here;
        value.map_or(Ok(f64::NAN), |value| total(&value, self.term))
    }
}
