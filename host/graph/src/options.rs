//! The choices that shape a plan, besides its graphs.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How activations are stored and multiplied. Sums, norm statistics, the loss, weights and moments
/// are always float32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    F32,
    Tf32,
    Bf16,
}

/// As the config spells it.
impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A rewrite that changes only speed, memory and rounding, and so can be turned off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Fusion {
    Attention,
    Rotary,
    Norm,
    CrossEntropy,
    Slice,
    Epilogue,
    Elementwise,
}

impl Fusion {
    pub const ALL: [Self; 7] = [
        Self::Attention,
        Self::Rotary,
        Self::Norm,
        Self::CrossEntropy,
        Self::Slice,
        Self::Epilogue,
        Self::Elementwise,
    ];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanOptions {
    pub precision: Precision,
    pub disabled: Vec<Fusion>,
    /// Whether the device wants convolutions' weights channels-last, or as PyTorch has them.
    pub channels_last_weights: bool,
    /// The most bytes of logits that a fused cross-entropy holds at a time.
    pub logits_bytes: usize,
    /// A plan that would need more working memory recomputes activations in its backward pass.
    pub recompute_above: usize,
    /// The backward pass makes the gradient in [buckets](crate::Plan::buckets).
    pub is_sharded: bool,
}

impl Default for PlanOptions {
    fn default() -> Self {
        let (precision, disabled, channels_last_weights) = Default::default();
        // Each chunk reads the weight twice and its gradient once, so few large ones are best.
        Self {
            precision,
            disabled,
            channels_last_weights,
            logits_bytes: 256 << 20,
            recompute_above: usize::MAX,
            is_sharded: false,
        }
    }
}

impl PlanOptions {
    pub(crate) fn allows(&self, fusion: Fusion) -> bool {
        !self.disabled.contains(&fusion)
    }
}
