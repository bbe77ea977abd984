//! What a device does with a step's gradient. Each setting means what it means in PyTorch.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use trainer_core::{Result, ensure};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Method {
    Sgd {
        momentum: f64,
        dampening: f64,
        nesterov: bool,
    },
    Adam {
        betas: [f64; 2],
        eps: f64,
        /// Weight decay shrinks the parameter instead of joining the gradient: AdamW.
        decoupled: bool,
    },
    Muon(Muon),
    Adafactor(Adafactor),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Muon {
    pub momentum: f64,
    pub nesterov: bool,
    pub ns_coefficients: [f64; 3],
    pub ns_steps: usize,
    pub eps: f64,
    pub adjust_lr_fn: AdjustLr,
}

/// How Muon scales the learning rate by a matrix's shape.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AdjustLr {
    #[default]
    Original,
    MatchRmsAdamw,
    SpectralUnclamped,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adafactor {
    pub beta2_decay: f64,
    pub eps: [f64; 2],
    pub d: f64,
}

impl Default for Muon {
    fn default() -> Self {
        Self {
            momentum: 0.95,
            nesterov: true,
            ns_coefficients: [3.4445, -4.775, 2.0315],
            ns_steps: 5,
            eps: 1e-7,
            adjust_lr_fn: AdjustLr::Original,
        }
    }
}

impl Default for Adafactor {
    fn default() -> Self {
        Self { beta2_decay: -0.8, eps: [f32::EPSILON.into(), 1e-3], d: 1.0 }
    }
}

impl Method {
    /// What it keeps for a parameter of this shape: PyTorch's names, with their shapes.
    pub fn moments(&self, shape: &[usize]) -> Vec<(&'static str, Vec<usize>)> {
        let names: &[_] = match (self, shape) {
            (Self::Sgd { momentum: 0.0, .. }, _) => &[],
            (Self::Sgd { .. } | Self::Muon(_), _) => &["momentum_buffer"],
            (Self::Adam { .. }, _) => &["exp_avg", "exp_avg_sq"],
            (Self::Adafactor(_), &[ref leading @ .., rows, columns]) => {
                let factors = [("row_var", [rows, 1]), ("col_var", [1, columns])];
                return factors.map(|(name, last)| (name, [leading, &last].concat())).into();
            }
            (Self::Adafactor(_), _) => &["variance"],
        };
        names.iter().map(|&name| (name, shape.to_vec())).collect()
    }

    /// Whether an element's step depends on no other. If not, an [`UpdatePlan`](crate::UpdatePlan)
    /// takes it.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Sgd { .. } | Self::Adam { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OptimizerSpec {
    pub method: Method,
    pub weight_decay: f64,
    /// The whole gradient is scaled down to this norm.
    pub clip_norm: Option<f64>,
    /// Each element is then limited to this magnitude.
    pub clip_value: Option<f64>,
}

impl OptimizerSpec {
    pub fn check(&self) -> Result<()> {
        for limit in [self.clip_norm, self.clip_value].into_iter().flatten() {
            ensure!(limit >= 0.0, "a gradient cannot be clipped to {limit}");
        }
        Ok(())
    }

    /// Gradient descent and no more, which keeps no moments.
    pub const PLAIN: Self = Self {
        method: Method::Sgd { momentum: 0.0, dampening: 0.0, nesterov: false },
        weight_decay: 0.0,
        clip_norm: None,
        clip_value: None,
    };
}
