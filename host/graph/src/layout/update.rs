//! The rules by which a step changes what the optimizer does not.

/// How a buffer changes at each step.
#[derive(Clone, Debug, PartialEq)]
pub struct BufferUpdate {
    pub slot: usize,
    pub rule: BufferRule,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BufferRule {
    /// The gradient buffer holds the weighted values from `offset` on, and then the weight.
    Average {
        offset: usize,
        momentum: f32,
    },
    Follow {
        slot: usize,
        momentum: Momentum,
    },
    Count,
}

/// The share of the way that a buffer moves toward the variable that it follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Momentum {
    Constant(f32),
    /// The one at this place among the step's rates.
    Rate(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum UpdateStage {
    BeforeStep,
    AfterStep,
}
