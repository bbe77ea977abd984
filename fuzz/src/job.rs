//! A few steps of the real coordinator, with sound plugins and two ranks that compute nothing. It is
//! where a checkpoint and a rank's reports are first used.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use trainer_base::{Fault, FaultKind, Limits};
use trainer_control::{
    Action, Batching, Command, ControlPlugin, ControlPlugins, Coordinator, Cursor, EarlyStopping,
    Ending, EvalOrder, Freeze, Length, LossFormula, Order, Outcome, Pass, Phase, PluginStates,
    RankFacts, Report, SavePolicy, Schedule, Snapshot, Start, StateDigest, TrainState,
};
use trainer_core::{
    Decision, Epoch, EpochPlan, Evaluation, Figure, Form, Key, Objective, Observation, Progress,
    Request, Revision, Tensor,
};

pub const LENGTH: Length = Length { epochs: Some(3), max_steps: None };
const MOST_ACTIONS: u32 = 200;
const MOST_DECISIONS: usize = 100;

pub fn schedule() -> Schedule {
    let objective = Objective::new(Form::Graph).term("loss", 1.0, "count");
    Schedule {
        key: Key(0),
        batching: Batching { batch: 4, micro_batch: 2 },
        eval_length: 4,
        eval_order: EvalOrder::default(),
        eval_every_epochs: 1,
        eval_every_steps: 0,
        early_stopping: Some(EarlyStopping::default()),
        groups: vec![Freeze::default()],
        decays: Vec::new(),
        loss_formula: LossFormula { objective, names: vec!["loss".into(), "count".into()] },
        cut_short_at: None,
        limits: Limits::default(),
    }
}

pub fn first_state() -> TrainState {
    let cursor = Cursor { length: LENGTH, train_length: 8, ..Cursor::default() };
    TrainState { cursor, ..TrainState::default() }
}

#[derive(Default)]
pub struct Run {
    pub saved: Vec<TrainState>,
    pub ending: Option<Ending>,
}

/// `alter` sees each report of the second rank.
pub fn run(train_state: TrainState, mut alter: impl FnMut(&mut Report)) -> Run {
    let mut ranks = [Rank { step: train_state.cursor.step, joined: None }; 2];
    let mut coordinator = Coordinator::new(Start {
        schedule: schedule(),
        saves: SavePolicy {
            every_steps: Some(3),
            best: vec![("loss".into(), None)],
            ..Default::default()
        },
        ranks: ranks.len(),
        rank_facts: RankFacts::new(),
        snapshot: Snapshot { id: 0, state_digest: ranks[0].digest(), train_state },
        is_state_large: false,
        is_sharded: false,
    });
    let (mut plugins, mut run, mut reports) = (Plugins::default(), Run::default(), VecDeque::new());
    for now in (0..MOST_ACTIONS).map(|nth| nth * Duration::from_millis(1)) {
        match coordinator.poll(&mut plugins) {
            Some(Action::Start { rank }) => {
                reports.push_back((rank, Report::Ready(RankFacts::new())))
            }
            Some(Action::Send { rank, command }) => {
                reports.extend(ranks[rank].answer(command).into_iter().map(|it| (rank, it)));
            }
            Some(Action::Save { snapshot, .. }) => run.saved.push(snapshot.train_state),
            Some(Action::End(ending)) => run.ending = Some(ending),
            Some(Action::Kill { .. } | Action::Record(_)) => {}
            None if reports.is_empty() => break,
            None => {
                for (rank, mut report) in reports.drain(..) {
                    (rank == 1).then(|| alter(&mut report));
                    coordinator.on_report(now, rank, report);
                }
                coordinator.on_time(now);
            }
        }
    }
    run
}

#[derive(Clone, Copy)]
struct Rank {
    step: u64,
    joined: Option<u64>,
}

impl Rank {
    fn digest(&self) -> StateDigest {
        StateDigest { step: self.step, finite: true, ..StateDigest::default() }
    }

    fn answer(&mut self, command: Command) -> Vec<Report> {
        match command {
            Command::Halt { generation, .. } => {
                let (step, state_digest) = (Some(self.step), Some(self.digest()));
                let (joined, awaited) = (self.joined, Vec::new());
                vec![Report::Halted { generation, joined, step, state_digest, awaited }]
            }
            Command::HandOver { into } => {
                vec![Report::Handed { into, state_digest: self.digest() }]
            }
            Command::Join(membership) => {
                self.step = membership.restore.map_or(self.step, |(_, digest)| digest.step);
                self.joined = Some(membership.generation);
                vec![Report::Joined]
            }
            Command::Order(order) => self.carry_out(order),
        }
    }

    fn carry_out(&mut self, Order { generation, number, task, work }: Order) -> Vec<Report> {
        self.step = task.step().unwrap_or(self.step);
        let totals = vec![1.0 / (1.0 + self.step as f32), 1.0];
        let passes = work.micro_batches.iter().map(|micro_batch| {
            let tensors =
                vec![("loss".into(), Tensor::vector(vec![0f32; micro_batch.places.len()]))];
            let observation =
                Some(Observation { indices: micro_batch.indices().collect(), tensors });
            Pass {
                totals: totals.clone(),
                observation,
                confusion: [([0, 1], 1)].into(),
                ..Pass::default()
            }
        });
        let gathered = Report::Gathered { generation, number, passes: passes.collect() };
        let outcome = Outcome { totals, state_digest: Some(self.digest()), ..Outcome::default() };
        let (phase, memory) = (Phase::Idle, Default::default());
        let heartbeat = Report::Heartbeat { phase, progress: number, waiting: 0, memory };
        let done = Report::Done { generation, number, outcome };
        task.gathers().then_some(gathered).into_iter().chain([done, heartbeat]).collect()
    }
}

/// The scheduler ends a run that claims to be long.
#[derive(Default)]
pub struct Plugins {
    decisions: usize,
}

impl ControlPlugins for Plugins {
    fn prepare(&mut self, epoch: Epoch) -> Result<Request, Fault> {
        Ok(Request::Begin(EpochPlan {
            observe: vec!["loss".into()],
            ..EpochPlan::permutation(&epoch)
        }))
    }
    fn page(&mut self, _: Epoch, first: u64, count: usize) -> Result<Vec<u64>, Fault> {
        Ok((first..).take(count).collect())
    }
    fn observe_samples(&mut self, _: &Arc<Observation>) -> Result<(), Fault> {
        Ok(())
    }
    fn revise(&mut self, _: Vec<u8>) -> Result<Arc<Revision>, Fault> {
        unreachable!("its sampler asks for no revision")
    }
    fn rescan(&mut self, _: u64) -> Result<Option<Arc<Revision>>, Fault> {
        Ok(None)
    }
    fn decide(&mut self, _: Progress) -> Result<Decision, Fault> {
        self.decisions += 1;
        Ok(if self.decisions > MOST_DECISIONS {
            Decision::Stop
        } else {
            Decision::Rates(vec![0.1])
        })
    }
    fn observe_evaluation(&mut self, _: &Evaluation) -> Result<(), Fault> {
        Ok(())
    }
    fn fold(&mut self, _: Vec<Vec<String>>) -> Result<(), Fault> {
        Ok(())
    }
    fn metrics(&mut self) -> Result<Vec<Figure>, Fault> {
        Ok(Vec::new())
    }
    fn states(&mut self) -> Result<PluginStates, Fault> {
        Ok(PluginStates { sampler: [1].into(), scheduler: [2].into() })
    }
    fn rewind(&mut self, _: &PluginStates, _: Option<&Arc<Revision>>) {}
    fn blame(&self, _: ControlPlugin, how: String) -> Fault {
        Fault::new(FaultKind::Contract, how)
    }
}
