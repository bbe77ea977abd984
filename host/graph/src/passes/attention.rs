//! Finds `softmax(queries · keysᵀ) · values`, with any scales, masks, dropout and grouped heads.

use std::collections::HashMap;

use trainer_core::op::{Binary, Compare, Op as CoreOp, Reduce};

use super::constants::Constant;
use crate::Dropout;
use crate::ir::{AttentionOp, Id, Ir, Op};
use crate::strided::{Strided, broadcast_together};

/// The most operations between the scores' matmul and their softmax.
const MOST_STEPS: usize = 8;
/// A mask this low gives a score no weight, beside one that is not masked. BERT's is the highest.
const HIDDEN: f32 = -1e4;

pub(super) fn run(ir: &mut Ir) {
    // Layers share their masks.
    let mut kinds = HashMap::new();
    ir.rewrite(|ir, id| rule(ir, id, &mut kinds));
}

/// What is done to the scores.
#[derive(Clone, Copy)]
enum Step {
    Add(Id),
    /// Where the condition is as given, this number stands in.
    Fill {
        condition: Id,
        when: bool,
        number: f32,
    },
}

struct Scores {
    factors: [Id; 2],
    scale: f32,
    /// From the matmul on, each with the scores that it gives.
    steps: Vec<(Step, Id)>,
}

#[derive(Clone, Copy, PartialEq)]
enum MaskKind {
    Nothing,
    /// With whether what it hides is at -∞.
    Causal(bool),
    Other,
}

fn rule(ir: &mut Ir, id: Id, kinds: &mut HashMap<(Id, [usize; 2]), MaskKind>) -> Option<Id> {
    let (CoreOp::Matmul, &[weights, values]) = ir.core(id)? else { return None };
    let (mut weights, mut dropout) = (regrouped(ir, weights), None);
    if let (&CoreOp::Dropout { probability }, &[kept]) = ir.core(weights)? {
        dropout =
            Some(Dropout { probability: probability.into(), stream: ir[weights].origin.stream });
        weights = regrouped(ir, only_here(ir, weights).map(|_| kept)?);
    }
    let guarded = as_nan_guard(ir, only_here(ir, weights)?);
    let softmax = guarded.unwrap_or(weights);
    let (&CoreOp::Softmax { axis }, &[scores]) = ir.core(softmax)? else { return None };
    let matrix =
        *ir[scores].shape.last_chunk::<2>().filter(|_| axis + 1 == ir[scores].shape.len())?;
    let Scores { factors, scale, steps } = as_scores(ir, scores, MOST_STEPS)?;

    let mut masks = Vec::new();
    for (step, scores) in steps {
        let mask = additive(ir, step)?;
        let kind = *kinds.entry((mask, matrix)).or_insert_with(|| kind_of(ir, mask, matrix));
        let replaces = matches!(step, Step::Fill { number, .. } if number != f32::NEG_INFINITY);
        masks.extend((kind != MaskKind::Nothing).then_some((mask, kind, replaces, scores)));
    }
    // Another mask may hide all that a query sees, and then it matters how low the rest is.
    let (count, is_alone) = (masks.len(), masks.len() == 1);
    masks.retain(
        |(_, kind, ..)| !matches!(*kind, MaskKind::Causal(is_exact) if is_exact || is_alone),
    );
    let (causal, mask_replaces) = (masks.len() < count, masks.iter().any(|it| it.2));
    let leading_of = |id: Id| leading_shape(ir, id);
    let (result, given) = (ir[id].shape.clone(), leading_of(id));
    let leading = masks.first().map_or(given.clone(), |it| leading_of(it.3));
    let are_alike =
        masks.iter().all(|it| leading_of(it.3) == leading && !ir[it.0].is_differentiable);
    let product = leading_of(scores).iter().product::<usize>();
    if !are_alike
        || mask_replaces && masks.len() > 1
        || product != given.iter().product::<usize>()
        || result.contains(&0)
    {
        return None;
    }
    let mask = masks.iter().map(|it| Some(it.0)).reduce(|a, b| ir.combine(Binary::Add, a?, b?));

    let own = trainer_core::broadcast_shapes(
        &leading_shape(ir, factors[0]),
        &leading_shape(ir, factors[1]),
    )
    .ok()?;
    let ((queries, by_queries), (turned, by_turned)) =
        (unscaled(ir, factors[0]), unscaled(ir, factors[1]));
    let keys = ir.transpose(turned)?;
    let (keys, by_keys) = unscaled(ir, keys);
    let queries = with_leading(ir, queries, &own, &leading)?;
    let [keys, values] =
        [(keys, &own), (values, &given)].map(|(x, from)| with_leading(ir, x, from, &leading));
    let [keys, values] = ungrouped(ir, [keys?, values?]);
    let scale = scale * by_queries * by_turned * by_keys;
    if !scale.is_normal() || ir[keys].shape.contains(&0) {
        return None;
    }
    let op =
        AttentionOp { scale, causal, dropout, mask_replaces, allows_empty_rows: guarded.is_some() };
    let mut inputs = vec![queries, keys, values];
    if let Some(mask) = mask {
        inputs.push(mask?);
    }
    let y = ir.fused(Op::Attention(op), &inputs, &[&leading, &result[given.len()..]].concat());
    ir.reshape(y, &result)
}

fn only_here(ir: &Ir, id: Id) -> Option<Id> {
    (ir.uses(id) == 1).then_some(id)
}

fn leading_shape(ir: &Ir, id: Id) -> Vec<usize> {
    ir[id].shape[..ir[id].shape.len() - 2].into()
}

/// Looks through a reshape that keeps the matrices, as from `[batch, heads]` to `[batch * heads]`.
fn regrouped(ir: &Ir, id: Id) -> Id {
    let x = ir.before_reshape(id);
    let keeps = ir[x].shape.last_chunk::<2>() == ir[id].shape.last_chunk() && ir.uses(id) == 1;
    if keeps { x } else { id }
}

/// The `x` of `where(isnan(x), 0, x)`, if nothing else reads it.
fn as_nan_guard(ir: &Ir, id: Id) -> Option<Id> {
    let (CoreOp::Select, &[is_nan, zero, x]) = ir.core(id)? else { return None };
    let is_guard = ir.core(is_nan)? == (&CoreOp::Compare { function: Compare::Ne }, &[x, x])
        && ir.as_number(zero)? == 0.0
        && (ir.uses(is_nan), ir.uses(x)) == (1, 3)
        && ir[x].shape == ir[id].shape;
    is_guard.then_some(x)
}

/// Exporters spell PyTorch's attention of a wholly masked query as such a guard on the softmax, whose
/// gradient would be NaN. Where the attention is not fused, this keeps NaN from arising at all.
pub(super) fn guard_rule(ir: &mut Ir, id: Id) -> Option<Id> {
    let softmax = as_nan_guard(ir, id)?;
    let (&CoreOp::Softmax { axis }, &[scores]) = ir.core(softmax)? else { return None };
    let highest = CoreOp::Reduce { function: Reduce::Max, axes: vec![axis], keep_axes: true };
    let (highest, [zero, hidden]) =
        (ir.apply(highest, &[scores])?, [0.0, f32::NEG_INFINITY].map(|it| ir.number(it)));
    let is_empty = ir.apply(CoreOp::Compare { function: Compare::Eq }, &[highest, hidden])?;
    let scores = ir.apply(CoreOp::Select, &[is_empty, zero, scores])?;
    let weights = ir.apply(CoreOp::Softmax { axis }, &[scores])?;
    ir.apply(CoreOp::Select, &[is_empty, zero, weights])
}

fn as_scores(ir: &Ir, id: Id, most_steps: usize) -> Option<Scores> {
    let (id, rest) = (only_here(ir, regrouped(ir, id))?, most_steps.checked_sub(1)?);
    let after = |x: Id, step: Step| {
        let mut scores = as_scores(ir, x, rest).filter(|_| ir[x].shape == ir[id].shape)?;
        scores.steps.push((step, id));
        Some(scores)
    };
    let fill = |condition, when, number| {
        let number = ir.as_number(number).filter(|&it| it <= HIDDEN)?;
        Some(Step::Fill { condition, when, number })
    };
    match ir.core(id)? {
        (CoreOp::Matmul, &[a, b]) => {
            Some(Scores { factors: [a, b], scale: 1.0, steps: Vec::new() })
        }
        (CoreOp::Select, &[condition, a, b]) => match fill(condition, true, a) {
            Some(step) => after(b, step),
            None => after(a, fill(condition, false, b)?),
        },
        _ if let Some((x, factor)) = ir.as_scaled(id) => {
            let mut scores = as_scores(ir, x, rest)?;
            scores.scale *= factor;
            for (step, _) in &mut scores.steps {
                let Step::Fill { number, .. } = step else { return None };
                *number = Some(*number * factor).filter(|&it| it < 0.0)?;
            }
            Some(scores)
        }
        _ => ir.either_way(id, Binary::Add).find_map(|[x, mask]| after(x, Step::Add(mask))),
    }
}

/// The step as a float for each score, which is zero where it leaves that alone.
fn additive(ir: &mut Ir, step: Step) -> Option<Id> {
    match step {
        Step::Add(mask) => Some(mask),
        Step::Fill { condition, when, number } => {
            let [a, b] = if when { [number, 0.0] } else { [0.0, number] }.map(|it| ir.number(it));
            ir.apply(CoreOp::Select, &[condition, a, b])
        }
    }
}

fn kind_of(ir: &Ir, mask: Id, [queries, keys]: [usize; 2]) -> MaskKind {
    let Some(mask) = Constant::of(ir, mask) else { return MaskKind::Other };
    let mut layouts = [mask.layout, Strided::row_major(&[queries, keys])];
    broadcast_together(&mut layouts);
    let (mut is_nothing, mut is_causal, mut is_exact) = (true, true, true);
    for (nth, number) in mask.elements(layouts[0]).enumerate() {
        let is_later = nth % keys > nth / keys % queries;
        is_nothing &= number == 0.0;
        is_causal &= if is_later { number <= HIDDEN } else { number == 0.0 };
        is_exact &= !is_later || number == f32::NEG_INFINITY;
    }
    match (is_nothing, is_causal) {
        (true, _) => MaskKind::Nothing,
        (_, true) => MaskKind::Causal(is_exact),
        _ => MaskKind::Other,
    }
}

fn unscaled(ir: &Ir, id: Id) -> (Id, f32) {
    ir.as_scaled(id).unwrap_or((id, 1.0))
}

/// Matrices that broadcast to the leading dimensions `from`, with those regrouped.
fn with_leading(ir: &mut Ir, x: Id, from: &[usize], to: &[usize]) -> Option<Id> {
    let matrix = *ir[x].shape.last_chunk::<2>()?;
    let x = ir.broadcast(x, &[from, &matrix].concat());
    ir.reshape(x, &[to, &matrix].concat())
}

/// Keys and values before their heads were repeated, if both were alike.
fn ungrouped(ir: &mut Ir, repeated: [Id; 2]) -> [Id; 2] {
    let fewer = repeated.map(|id| {
        let (spread, mut shape) = (ir.before_reshape(id), ir[id].shape.clone());
        let (CoreOp::Broadcast { shape: wide }, &[x]) = ir.core(spread)? else { return None };
        let (repeats, heads) = (wide.len().checked_sub(3)?, shape.len().checked_sub(3)?);
        let mut narrow = wide.clone();
        let times = std::mem::replace(&mut narrow[repeats], 1);
        if ir[x].shape != narrow
            || wide[repeats + 1..] != shape[heads + 1..]
            || shape[heads] % times != 0
        {
            return None;
        }
        shape[heads] /= times;
        Some((ir.reshape(x, &shape)?, times))
    });
    match fewer {
        [Some((keys, times)), Some((values, again))] if times == again => [keys, values],
        _ => repeated,
    }
}
