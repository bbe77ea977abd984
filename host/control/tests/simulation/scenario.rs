//! What is to be run: the config, and the faults that recur on every try.

use std::collections::VecDeque;
use std::time::Duration;

use trainer_base::Limits;
use trainer_base::limits::Time;
use trainer_control::*;
use trainer_core::{Form, Key, Objective};

use super::script::Script;

/// Times are in milliseconds.
pub const BEAT: u64 = 100;
pub const SILENCE: u64 = 600;
pub const STALL: u64 = 1500;
pub const STARTUP: u64 = 2500;

pub const TRAIN_LENGTH: u64 = 68;
pub const EVAL_LENGTH: u64 = 37;

/// The machines besides the coordinator's, which is machine 0.
#[derive(Clone, Copy, Default)]
pub struct Agents {
    /// The first step waits for these.
    pub expected: usize,
    /// These may join later.
    pub spare: usize,
    /// With fewer, the run is held.
    pub least: usize,
    pub ranks_each: usize,
}

/// A scripted fault.
#[derive(Clone, Copy)]
pub enum PlannedFault {
    KillRank(usize),
    KillMachine(usize),
    ReturnMachine(usize),
}

#[derive(Clone)]
pub struct Scenario {
    pub schedule: Schedule,
    pub length: Length,
    pub saves: SavePolicy,
    pub script: Script,
    pub train_length: u64,
    /// On the coordinator's machine.
    pub ranks: usize,
    pub agents: Agents,
    /// Each as its dataset and index.
    pub bad_samples: Vec<(usize, u64)>,
    pub non_finite_steps: Vec<u64>,
    /// It kills whichever rank has its first micro-batch.
    pub deadly_step: Option<u64>,
    /// Only its first process starts.
    pub irreplaceable: Option<usize>,
    pub slow_rank: Option<usize>,
    /// In order, each with the step that it follows.
    pub planned_faults: VecDeque<(u64, PlannedFault)>,
    pub is_metered: bool,
    pub is_state_large: bool,
    pub is_sharded: bool,
}

impl Scenario {
    /// Three epochs of five steps. A full batch has eight micro-batches, and the last has fewer.
    pub fn plain(ranks: usize) -> Self {
        let time = |ms| Time(Duration::from_millis(ms));
        let (silence, stall, startup) = (time(SILENCE), time(STALL), time(STARTUP));
        let objective = Objective::new(Form::Graph).term("loss", 1.0, "count");
        Self {
            schedule: Schedule {
                cut_short_at: None,
                key: Key(1),
                batching: Batching { batch: 15, micro_batch: 2 },
                eval_length: EVAL_LENGTH,
                eval_order: Default::default(),
                eval_every_epochs: 1,
                eval_every_steps: 0,
                early_stopping: None,
                groups: vec![Freeze::default()],
                decays: Vec::new(),
                loss_formula: LossFormula { objective, names: vec!["loss".into(), "count".into()] },
                limits: Limits { silence, stall, startup, bad_samples: 0.05, ..Limits::default() },
            },
            length: Length { epochs: Some(3), max_steps: None },
            saves: SavePolicy::default(),
            script: Script::default(),
            train_length: TRAIN_LENGTH,
            ranks,
            agents: Agents::default(),
            bad_samples: Vec::new(),
            non_finite_steps: Vec::new(),
            deadly_step: None,
            irreplaceable: None,
            slow_rank: None,
            planned_faults: VecDeque::new(),
            is_metered: false,
            is_state_large: false,
            is_sharded: false,
        }
    }

    /// Varies all that the result depends on. A few of these overrun a budget.
    pub fn varied(key: Key) -> Self {
        let (mut it, mut random) = (Self::plain(1), key.stream());
        it.schedule.key = key;
        it.schedule.batching.batch = 13 + random.below(6) as usize;
        it.schedule.eval_every_epochs = random.below(3);
        it.schedule.eval_every_steps = [0, 0, 3, 5][random.below(4) as usize];
        it.schedule.limits.bad_steps = 2;
        it.length.max_steps = random.chance(0.3).then(|| 8 + random.below(6));
        it.script.is_active = random.chance(0.7);
        it.script.stops_at = random.chance(0.15).then(|| 7 + random.below(6));
        for _ in 0..[0, 0, 1, 1, 2, 2, 3, 4][random.below(8) as usize] {
            let set = if random.chance(0.7) { TRAINING_SET } else { EVALUATION_SET };
            it.bad_samples.push((set, random.below(EVAL_LENGTH)));
        }
        for _ in 0..[0, 0, 0, 0, 1, 1, 2, 3][random.below(8) as usize] {
            it.non_finite_steps.push(1 + random.below(14));
        }
        it
    }

    pub fn start(&self) -> Snapshot {
        let plugins = self.script.clone().states().unwrap();
        let cursor = Cursor {
            length: self.length,
            train_length: self.train_length,
            plugins,
            ..Cursor::default()
        };
        let state_digest = StateDigest { step: 0, variables: 1, optimizer: 1, finite: true };
        Snapshot {
            id: 0,
            state_digest,
            train_state: TrainState { cursor, ..TrainState::default() },
        }
    }
}
