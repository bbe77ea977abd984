//! The memory that a run needs, by part, and whether the machine has it.

use std::fmt;

use bytesize::ByteSize;
use trainer_base::{ConfigError, memory};
use trainer_config::Switch;
use trainer_control::Batching;
use trainer_executor::{Hardware, Shard};
use trainer_graph::{Layout, Method, StateLayout};

use crate::resolve::Resolved;

/// How many ranks there are.
#[derive(Clone, Copy)]
pub struct Ranks {
    pub here: usize,
    pub in_all: usize,
}

impl Ranks {
    pub const ONE: Self = Self { here: 1, in_all: 1 };

    /// A lone rank has nobody to share with.
    pub(crate) fn may_shard(self, setting: Switch) -> bool {
        self.in_all > 1 && !matches!(setting, Switch::Set(false))
    }
}

/// In bytes, for each rank, or for the one with the largest shard.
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
    pub is_sharded: bool,
}

/// All that the memory of a run follows from, but for its plans.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub resolved: &'a Resolved,
    pub hardware: &'a Hardware,
    pub layout: &'a Layout,
    pub method: &'a Method,
    pub batching: Batching,
    pub ranks: Ranks,
}

impl Job<'_> {
    /// With no activations yet.
    pub fn memory(&self, is_sharded: bool) -> MemoryPlan {
        let (&Self { layout, ranks, .. }, leaves) = (self, self.batching.leaves());
        let shard = is_sharded.then(|| layout.largest_shard(ranks.in_all));
        let floats = match &shard {
            // With what is on its way out, and in.
            Some(shard) => Shard::sums_len(shard, leaves) + 3 * self.hardware.chunk(layout),
            // A gradient for each level of the rank's part of the summation tree.
            None => (1 + leaves.div_ceil(ranks.in_all).ilog2() as usize) * layout.grad_len(),
        };
        MemoryPlan {
            frozen: layout.frozen_bytes(),
            state: StateLayout::new(shard.as_ref().unwrap_or(layout), self.method).bytes,
            gradients: floats * size_of::<f32>(),
            activations: 0,
            recomputes: false,
            is_sharded,
        }
    }

    /// What a rank may use for activations beside the rest of this plan.
    pub fn room_beside(&self, memory: &MemoryPlan) -> usize {
        // The rest is for loaders, workspaces and other programs.
        let (room, ranks) = match self.hardware.gpus() {
            Some(gpus) => (gpus.gpu.usable_memory() / 16 * 15, 1),
            None => (memory::of_machine() as usize / 8 * 7, self.ranks.here),
        };
        room.saturating_sub(memory.total(ranks)) / ranks
    }

    /// The working memory above which a rank's plans recompute activations.
    pub fn recompute_above(&self, memory: &MemoryPlan) -> usize {
        let config = &self.resolved.config;
        match config.train.recompute {
            Switch::Auto(_) => self.room_beside(memory).min(config.limits.plan_bytes()),
            Switch::Set(true) => 0,
            Switch::Set(false) => usize::MAX,
        }
    }

    /// Refuses a run that does not fit, unless the config has a limit of its own. On a GPU, the choice of a
    /// micro-batch has done so for a run that cannot shard.
    pub fn check(&self, memory: &MemoryPlan) -> Result<(), ConfigError> {
        let (Self { resolved, ranks, .. }, config) = (self, &self.resolved.config);
        let (room, here, device) = match self.hardware.gpus() {
            None => (memory::of_machine() as usize, ranks.here, "this machine"),
            Some(gpus) if memory.is_sharded && config.train.is_micro_batch_open() => {
                (gpus.gpu.usable_memory(), 1, &*gpus.gpu.name)
            }
            Some(_) => return Ok(()),
        };
        if config.limits.plan_memory.is_some() || memory.total(here) <= room {
            return Ok(());
        }
        let with_activations =
            |other: MemoryPlan| MemoryPlan { activations: memory.activations, ..other };
        let on = |count: usize| {
            let ranks = Ranks { here: count, in_all: ranks.in_all / ranks.here * count };
            with_activations(Self { ranks, ..*self }.memory(memory.is_sharded && ranks.in_all > 1))
        };
        let fewer = (1..here).rfind(|&count| on(count).total(count) <= room);
        let advice = match fewer {
            _ if with_activations(self.memory(ranks.in_all > 1)).total(here) <= room => {
                "It would fit with train.shard = true.".into()
            }
            Some(count) => format!("It would fit with --ranks {count}."),
            None if MemoryPlan { activations: 0, ..*memory }.total(here) > room => {
                "Train fewer parameters, with model.trainable, or keep fewer moments, with \
                 optimizer.kind = \"adafactor\", or use more machines or GPUs."
                    .into()
            }
            None if matches!(config.train.recompute, Switch::Set(false)) => {
                "Set train.recompute = true, or a smaller train.micro_batch.".into()
            }
            None => "Set a smaller train.micro_batch.".into(),
        };
        let [all, room] = [memory.total(here), room].map(|bytes| ByteSize(bytes as u64));
        let why = format!(
            "with model plugin {:?} the run needs {all} of memory or more, and {device} has {room}",
            config.model.plugin
        );
        let lines = [
            format!("For each rank: {memory}."),
            advice,
            "To try anyway, set limits.plan_memory.".into(),
        ];
        Err(resolved.source.refuse("model", why).with_lines(lines))
    }
}

impl MemoryPlan {
    /// For so many ranks on a machine's CPU, or for one on its GPU.
    pub fn total(&self, ranks: usize) -> usize {
        self.frozen + ranks * (self.state + self.gradients + self.activations)
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [frozen, state, gradients, activations] =
            [self.frozen, self.state, self.gradients, self.activations]
                .map(|it| ByteSize(it as u64));
        if self.is_sharded {
            write!(f, "with sharding: ")?;
        }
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
