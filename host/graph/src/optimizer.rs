//! What a device does with a step's gradient. Each setting means what it means in PyTorch.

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
}

impl Method {
    /// PyTorch's names for the values that it keeps for each element of a parameter.
    pub fn moments(&self) -> &'static [&'static str] {
        match *self {
            Self::Sgd { momentum: 0.0, .. } => &[],
            Self::Sgd { .. } => &["momentum_buffer"],
            Self::Adam { .. } => &["exp_avg", "exp_avg_sq"],
        }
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
}

impl OptimizerSpec {
    /// Gradient descent and no more, which keeps no moments.
    pub const PLAIN: Self = Self {
        method: Method::Sgd { momentum: 0.0, dampening: 0.0, nesterov: false },
        weight_decay: 0.0,
        clip_norm: None,
        clip_value: None,
    };
}
