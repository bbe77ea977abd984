//! The memory that a run needs, by part, and whether the machine has it.

use std::fmt;

use bytesize::ByteSize;
use trainer_base::{ConfigError, memory};
use trainer_config::Switch;
use trainer_control::Batching;
use trainer_executor::Hardware;
use trainer_graph::{Layout, StateLayout};

use crate::resolve::Resolved;

/// How many ranks there are.
#[derive(Clone, Copy)]
pub struct Ranks {
    pub here: usize,
    pub in_all: usize,
}

impl Ranks {
    pub const ONE: Self = Self { here: 1, in_all: 1 };
}

/// In bytes, for each rank.
#[derive(Clone, Copy)]
pub struct MemoryPlan {
    /// The ranks of a machine share them on the CPU.
    pub frozen: usize,
    /// The other weights, and the optimizer's state.
    pub state: usize,
    pub gradients: usize,
    /// With a GPU's workspaces.
    pub activations: usize,
    pub recomputes: bool,
}

impl MemoryPlan {
    /// With no activations yet.
    pub(crate) fn new(
        layout: &Layout,
        state: &StateLayout,
        batching: Batching,
        ranks: Ranks,
    ) -> Self {
        // A rank keeps a gradient for each level of its part of the summation tree.
        let levels = 1 + batching.leaves().div_ceil(ranks.in_all).ilog2() as usize;
        let gradients = levels * layout.grad_len() * size_of::<f32>();
        Self {
            frozen: state.frozen_bytes,
            state: state.bytes,
            gradients,
            activations: 0,
            recomputes: false,
        }
    }

    /// For so many ranks on a machine's CPU, or for one on its GPU.
    pub fn total(&self, ranks: usize) -> usize {
        self.frozen + ranks * (self.state + self.gradients + self.activations)
    }

    /// The working memory above which a rank's plans recompute activations.
    pub(crate) fn recompute_above(
        &self,
        resolved: &Resolved,
        hardware: &Hardware,
        ranks: Ranks,
    ) -> usize {
        // The rest is for loaders, workspaces and other programs.
        let (room, ranks) = match hardware.gpus() {
            Some(gpus) => (gpus.gpu.usable_memory() / 16 * 15, 1),
            None => (memory::of_machine() as usize / 8 * 7, ranks.here),
        };
        let left = room.saturating_sub(self.total(ranks)) / ranks;
        match resolved.config.train.recompute {
            Switch::Auto(_) => left.min(resolved.config.limits.plan_bytes()),
            Switch::Set(true) => 0,
            Switch::Set(false) => usize::MAX,
        }
    }

    /// Refuses a run that the machine's CPU cannot hold, unless the config has a limit of its own.
    pub(crate) fn check(
        &self,
        resolved: &Resolved,
        hardware: &Hardware,
        ranks: Ranks,
    ) -> Result<(), ConfigError> {
        let (room, config) = (memory::of_machine() as usize, &resolved.config);
        if hardware.gpus().is_some()
            || config.limits.plan_memory.is_some()
            || self.total(ranks.here) <= room
        {
            return Ok(());
        }
        let fits = |changed: Self| changed.total(ranks.here) <= room;
        let fewer = (1..ranks.here).rfind(|&count| self.total(count) <= room);
        let advice = match fewer {
            Some(count) => format!("It would fit with --ranks {count}."),
            None if !fits(Self { activations: 0, ..*self }) => {
                "Train fewer parameters, with model.trainable, or keep fewer moments, with \
                 optimizer.kind = \"adafactor\"."
                    .into()
            }
            None if matches!(config.train.recompute, Switch::Set(false)) => {
                "Set train.recompute = true, or a smaller train.micro_batch.".into()
            }
            None => "Set a smaller train.micro_batch.".into(),
        };
        let [all, room] = [self.total(ranks.here), room].map(|bytes| ByteSize(bytes as u64));
        let why = format!(
            "with model plugin {:?} the run needs {all} of memory or more, and this machine has {room}",
            config.model.plugin
        );
        let lines = [
            format!("For each rank: {self}."),
            advice,
            "To try anyway, set limits.plan_memory.".into(),
        ];
        Err(resolved.source.refuse("model", why).with_lines(lines))
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [frozen, state, gradients, activations] =
            [self.frozen, self.state, self.gradients, self.activations]
                .map(|it| ByteSize(it as u64));
        if self.frozen > 0 {
            write!(f, "frozen weights {frozen}, ")?;
        }
        let kind = if self.recomputes { "recomputed " } else { "" };
        write!(
            f,
            "weights and optimizer {state}, gradients {gradients}, {kind}activations {activations}"
        )
    }
}
