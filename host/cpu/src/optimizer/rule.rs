//! The arithmetic of PyTorch's SGD, Adam and AdamW.

use trainer_graph::{Method, OptimizerSpec, Slot};

/// Smaller moments become zero, before they decay into denormals, which are slow.
const SMALLEST_MOMENT: f32 = 1e-30;

/// The coefficients of one step of one parameter.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    /// The gradient is scaled, then limited, and then gains `decay` times the parameter.
    scale: f32,
    limit: f32,
    decay: f32,
    rate: f32,
    descent: Descent,
}

#[derive(Clone, Copy)]
enum Descent {
    Plain,
    Momentum { momentum: f32, gain: f32, nesterov: bool },
    Adam { shrink: f32, gains: [f32; 2], beta2: f32, correction: f32, eps: f32 },
}

impl Rule {
    /// `step` counts from 1. `None` unless the method is elementwise.
    pub fn new(
        spec: &OptimizerSpec,
        slot: &Slot,
        rates: &[f64],
        step: u64,
        scale: f32,
    ) -> Option<Self> {
        let (mut rate, (method, mut decay)) = (slot.rate(rates), slot.stepped_by(spec));
        let descent = match *method {
            Method::Muon(_) | Method::Adafactor(_) => return None,
            Method::Sgd { momentum: 0.0, .. } => Descent::Plain,
            Method::Sgd { momentum, dampening, nesterov } => {
                let gain = if step == 1 { 1.0 } else { (1.0 - dampening) as f32 };
                Descent::Momentum { momentum: momentum as f32, gain, nesterov }
            }
            Method::Adam { betas, eps, decoupled } => {
                let shrink = if decoupled { 1.0 - rate * std::mem::take(&mut decay) } else { 1.0 };
                let biases = betas.map(|beta| 1.0 - libm::pow(beta, step as f64));
                rate /= biases[0];
                Descent::Adam {
                    shrink: shrink as f32,
                    gains: betas.map(|beta| (1.0 - beta) as f32),
                    beta2: betas[1] as f32,
                    correction: biases[1].sqrt().recip() as f32,
                    eps: eps as f32,
                }
            }
        };
        let limit = spec.clip_value.unwrap_or(f64::INFINITY) as f32;
        Some(Self { scale, limit, decay: decay as f32, rate: rate as f32, descent })
    }

    /// Steps `values` along the gradient `sums * share`.
    #[inline(always)]
    pub fn apply(
        self,
        values: &mut [f32],
        grads: &[f32],
        share: f32,
        first: &mut [f32],
        second: &mut [f32],
    ) {
        let (rate, elements) = (self.rate, values.iter_mut().zip(grads));
        match self.descent {
            Descent::Plain => {
                for (value, &sum) in elements {
                    *value -= rate * self.slope(sum * share, *value);
                }
            }
            Descent::Momentum { momentum, gain, nesterov } => {
                for ((value, &sum), velocity) in elements.zip(first) {
                    let slope = self.slope(sum * share, *value);
                    let moved = momentum * *velocity + gain * slope;
                    *value -= rate * if nesterov { slope + momentum * moved } else { moved };
                    *velocity = flushed(moved);
                }
            }
            Descent::Adam { shrink, gains, beta2, correction, eps } => {
                for (((value, &sum), first), second) in elements.zip(first).zip(second) {
                    let slope = self.slope(sum * share, *value);
                    let mean = *first + gains[0] * (slope - *first);
                    let square = beta2 * *second + gains[1] * slope * slope;
                    *value = *value * shrink - rate * (mean / (square.sqrt() * correction + eps));
                    (*first, *second) = (flushed(mean), flushed(square));
                }
            }
        }
    }

    #[inline(always)]
    fn slope(&self, gradient: f32, value: f32) -> f32 {
        let scaled = gradient * self.scale;
        let clipped = if scaled.abs() > self.limit { self.limit.copysign(scaled) } else { scaled };
        clipped + self.decay * value
    }
}

#[inline(always)]
fn flushed(moment: f32) -> f32 {
    if moment.abs() < SMALLEST_MOMENT { 0.0 } else { moment }
}
