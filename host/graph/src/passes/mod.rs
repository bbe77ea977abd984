//! Rewrites of the graph, before autodiff. A pattern is looked for in its simplest spelling, which
//! `simplify` brings the others to.

mod attention;
mod autocast;
mod constants;
mod cross_entropy;
mod norm;
mod rotary;
mod simplify;
mod slices;
mod volumes;

use trainer_core::{Result, ensure};

use crate::ir::Ir;
use crate::{Fusion, PlanOptions, Precision};

/// One rewrite may make way for another, but not without end.
const MOST_ROUNDS: usize = 4;

pub(crate) fn run(ir: &mut Ir, options: &PlanOptions) -> Result<()> {
    ir.sweep();
    ir.rewrite(volumes::rule);
    ensure!(!volumes::remain(ir), "a 3D convolution or pooling has too many elements");
    _ = (0..MOST_ROUNDS).all(|_| ir.rewrite(simplify::rule));
    if options.allows(Fusion::Norm) {
        _ = (0..MOST_ROUNDS).all(|_| ir.rewrite(norm::rule));
    }
    norm::share_moments(ir);
    if options.allows(Fusion::Attention) {
        attention::run(ir);
    }
    ir.rewrite(attention::guard_rule);
    if options.allows(Fusion::Rotary) {
        ir.rewrite(rotary::rule);
    }
    if options.allows(Fusion::CrossEntropy) {
        cross_entropy::run(ir);
    }
    if options.allows(Fusion::Slice) {
        slices::run(ir);
    }
    if options.precision == Precision::Bf16 {
        autocast::run(ir);
    }
    Ok(())
}
