//! A simulated rank process, phase by phase. Its weights are a hash of all that went into them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use trainer_base::memory::Usage;
use trainer_base::{Fault, FaultKind};
use trainer_control::*;
use trainer_core::{Key, Observation, Revision, Tensor};

use super::chaos::InjectedFault;
use super::scenario::{SILENCE, STALL};
use super::world::Host;

const PATIENCE: u64 = 2 * STALL + SILENCE;

/// What a generation all-reduces through.
pub struct ShmAllReduce {
    members: Vec<usize>,
    /// How many barriers each member is seen to have reached.
    barrier_count: Vec<u64>,
    sums: Vec<Sum>,
    pulsed: u64,
}

impl ShmAllReduce {
    pub fn new(members: &[usize]) -> Self {
        let (barrier_count, sums) = (vec![0; members.len()], vec![Sum::default(); members.len()]);
        Self { members: members.to_vec(), barrier_count, sums, pulsed: 0 }
    }
}

#[derive(Clone, Default)]
struct Sum {
    gradient: u64,
    indices: Vec<u64>,
    is_not_finite: bool,
}

#[derive(Clone, Copy)]
struct Group {
    generation: u64,
    at: usize,
    barrier_count: u64,
}

struct Assignment {
    command: Command,
    revision: Option<Arc<Revision>>,
    /// The joins received before it. A halt cancels all since the last one.
    term: u64,
}

/// What the step thread does at its next move.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Start,
    Idle,
    Survey,
    Restore,
    Load,
    Compute,
    Arrive,
    Meet { since: u64 },
    Update,
    Finish,
}

pub struct Rank {
    pub rank: usize,
    pub order_gate: OrderGate,
    pub weights: u64,
    /// The place and the number of members for which it last took a shard of the state.
    shard: (usize, usize),
    pub is_mute: bool,
    pub is_crawling: bool,
    /// It has taken a copy since this was last cleared.
    pub has_restored: bool,
    /// For the world to send.
    pub said: Vec<Report>,
    assignments: VecDeque<Assignment>,
    revision: Option<Arc<Revision>>,
    term: u64,
    first_live_term: u64,
    stage: Stage,
    group_rank: Option<Group>,
    sum: Sum,
    busy: u64,
    progress: u64,
    progress_told: u64,
    waiting: u64,
}

/// What follows a move.
pub enum Next {
    /// Another, when this piece of work is done.
    Work,
    /// Likewise, and peers that wait should look again.
    Arrived,
    Wait,
    Die,
}

impl Rank {
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            order_gate: OrderGate::default(),
            weights: 0,
            shard: (0, 1),
            is_mute: false,
            is_crawling: false,
            has_restored: false,
            said: Vec::new(),
            assignments: VecDeque::new(),
            revision: None,
            term: 0,
            first_live_term: 0,
            stage: Stage::Start,
            group_rank: None,
            sum: Sum::default(),
            busy: 0,
            progress: 0,
            progress_told: 0,
            waiting: 0,
        }
    }

    pub fn is_starting(&self) -> bool {
        self.stage == Stage::Start
    }

    pub fn is_computing(&self) -> bool {
        self.stage == Stage::Compute
    }

    pub fn peers(&self, host: &Host) -> usize {
        self.group_rank
            .map_or(0, |group_rank| host.exchanges[&group_rank.generation].members.len() - 1)
    }

    /// The listener thread.
    pub fn hear(&mut self, command: Command) {
        match &command {
            Command::Halt { .. } => self.first_live_term = self.term + 1,
            Command::Join(membership) => {
                (self.revision, self.term) = (membership.revision.clone(), self.term + 1);
            }
            Command::Order(Order { task: Task::Revise(revision), .. }) => {
                self.revision = Some(revision.clone());
            }
            Command::Order(_) | Command::HandOver { .. } => {}
        }
        let (revision, term) = (self.revision.clone(), self.term);
        self.assignments.push_back(Assignment { command, revision, term });
    }

    /// The heartbeat thread.
    pub fn beat(&mut self, host: &mut Host) {
        self.progress += u64::from(self.is_crawling);
        let (progress, waiting) = (self.progress, self.waiting);
        if std::mem::replace(&mut self.progress_told, progress) != progress
            && let Some(group_rank) = self.group_rank
        {
            host.exchange(group_rank.generation).pulsed = host.now;
        }
        let phase = match self.stage {
            Stage::Start => Phase::Starting,
            Stage::Idle => Phase::Idle,
            Stage::Survey | Stage::Restore => Phase::Copying,
            Stage::Load => Phase::Loading,
            Stage::Compute | Stage::Finish => Phase::Computing,
            Stage::Arrive | Stage::Meet { .. } => Phase::Reducing,
            Stage::Update => Phase::Updating,
        };
        self.said.push(Report::Heartbeat { phase, progress, waiting, memory: Usage::default() });
    }

    /// One move of the step thread.
    pub fn advance(&mut self, host: &mut Host) -> Next {
        self.is_crawling = false;
        if self.is_starting() {
            self.said.push(Report::Ready(RankFacts::new()));
            return self.go(Stage::Idle);
        }
        let Some(assignment) = self.assignments.pop_front() else { return Next::Wait };
        let is_cancelled = assignment.term < self.first_live_term;
        let next = match (&assignment.command, self.stage) {
            (Command::Halt { .. } | Command::HandOver { .. }, Stage::Idle) => {
                self.go(Stage::Survey)
            }
            (&Command::Halt { generation, digests }, _) => self.halt(generation, digests, host),
            (&Command::HandOver { into }, _) => {
                let state_digest = self.survey(Some(into), host).unwrap_or_default();
                self.said.push(Report::Handed { into, state_digest });
                self.go(Stage::Idle)
            }
            (Command::Join(_), Stage::Idle) => self.go(Stage::Restore),
            (Command::Join(membership), Stage::Restore) => self.join(membership, host),
            (Command::Join(_), Stage::Update) => {
                self.said.extend(self.order_gate.step.map(|_| Report::Joined));
                self.go(Stage::Idle)
            }
            (Command::Join(_), _) => self.reduce(None, is_cancelled, host),
            (Command::Order(order), _) => {
                self.obey(order, assignment.revision.as_deref(), is_cancelled, host)
            }
        };
        if self.stage != Stage::Idle {
            self.assignments.push_front(assignment);
        }
        next
    }

    fn go(&mut self, stage: Stage) -> Next {
        (self.stage, self.progress) = (stage, self.progress + 1);
        Next::Work
    }

    fn fail(&mut self, number: Option<u64>, fault: Fault) -> Next {
        self.order_gate.pause();
        if fault.kind != FaultKind::Cancelled {
            let generation = self.order_gate.joined.unwrap();
            self.said.push(Report::Failed { generation, number, fault });
        }
        self.go(Stage::Idle)
    }

    fn survey(&self, into: Option<StateId>, host: &mut Host) -> Option<StateDigest> {
        // The shards' digests add up to that of the whole only if they are of one division.
        let ((at, ranks), variables) = (self.shard, u128::from(self.weights));
        let part = |at: usize| u128::from(Key(ranks as u64).at(at as u64).0);
        let optimizer = if at > 0 {
            part(at)
        } else {
            (1..ranks).map(part).fold(variables, u128::wrapping_sub)
        };
        let state_digest =
            StateDigest { step: self.order_gate.step?, variables, optimizer, finite: true };
        if let Some(copy) = into.map(|id| host.copy(id)) {
            let optimizer =
                copy.map_or(optimizer, |others| others.optimizer.wrapping_add(optimizer));
            *copy = Some(StateDigest { optimizer, ..state_digest });
        }
        Some(state_digest)
    }

    fn restore(&mut self, id: StateId, state_digest: StateDigest, host: &mut Host) {
        assert_eq!(*host.copy(id), Some(state_digest), "a rank was given another state");
        (self.weights, self.has_restored) = (state_digest.variables as u64, true);
    }

    fn absent(group_rank: Group, host: &Host) -> impl Iterator<Item = usize> {
        let ShmAllReduce { members, barrier_count, .. } = &host.exchanges[&group_rank.generation];
        let peers = (0..members.len())
            .filter(move |&at| at != group_rank.at && barrier_count[at] < group_rank.barrier_count);
        peers.map(|at| members[at])
    }

    fn halt(&mut self, generation: u64, digests: bool, host: &mut Host) -> Next {
        self.order_gate.pause();
        let awaited = self
            .group_rank
            .take()
            .map(|group_rank| Self::absent(group_rank, host).collect())
            .unwrap_or_default();
        let OrderGate { joined, step, .. } = self.order_gate;
        let state_digest = self.survey(None, host).filter(|_| digests);
        self.said.push(Report::Halted { generation, joined, step, state_digest, awaited });
        self.go(Stage::Idle)
    }

    fn join(&mut self, membership: &Membership, host: &mut Host) -> Next {
        let at = membership.members.iter().position(|&rank| rank == self.rank).unwrap();
        let shard = if host.scenario.is_sharded { (at, membership.members.len()) } else { (0, 1) };
        if let Some((id, state_digest)) = membership.restore {
            self.restore(id, state_digest, host);
            self.shard = shard;
        }
        assert_eq!(self.shard, shard, "a rank keeps a shard of another division");
        self.order_gate.join(membership);
        self.sum = Sum::default();
        self.group_rank = Some(Group { generation: membership.generation, at, barrier_count: 0 });
        self.go(Stage::Arrive)
    }

    /// Two barriers. A rank that is halted at the second leaves, while its peers may go on.
    fn reduce(&mut self, number: Option<u64>, is_cancelled: bool, host: &mut Host) -> Next {
        let group_rank = self.group_rank.as_mut().unwrap();
        let Stage::Meet { since } = self.stage else {
            let exchange = host.exchange(group_rank.generation);
            group_rank.barrier_count += 1;
            if !self.is_mute {
                exchange.barrier_count[group_rank.at] = group_rank.barrier_count;
            }
            if group_rank.barrier_count % 2 == 1 {
                exchange.sums[group_rank.at] = std::mem::take(&mut self.sum);
            }
            self.go(Stage::Meet { since: host.now });
            return Next::Arrived;
        };
        let group_rank = *group_rank;
        let exchange = &host.exchanges[&group_rank.generation];
        if Self::absent(group_rank, host).next().is_some() {
            self.waiting += 1;
            return if is_cancelled {
                self.fail(number, Fault::new(FaultKind::Cancelled, "halted"))
            } else if host.now - since.max(exchange.pulsed) > PATIENCE {
                self.fail(number, Fault::new(FaultKind::RankStall, "no peer came"))
            } else {
                Next::Wait
            };
        }
        if group_rank.barrier_count.is_multiple_of(2) {
            return self.go(Stage::Update);
        }
        for sum in &exchange.sums {
            self.sum.gradient = self.sum.gradient.wrapping_add(sum.gradient);
            self.sum.indices.extend(&sum.indices);
            self.sum.is_not_finite |= sum.is_not_finite;
        }
        self.go(Stage::Arrive)
    }

    fn obey(
        &mut self,
        order: &Order,
        revision: Option<&Revision>,
        is_cancelled: bool,
        host: &mut Host,
    ) -> Next {
        match self.stage {
            Stage::Idle if is_cancelled || !self.order_gate.admits(order) => Next::Work,
            Stage::Idle => {
                self.busy = host.now;
                self.go(Stage::Load)
            }
            Stage::Load => match Self::load(order, is_cancelled, host) {
                Ok(()) => self.go(Stage::Compute),
                Err(fault) => self.fail(Some(order.number), fault),
            },
            Stage::Compute => self.compute(order, revision, host),
            Stage::Update => self.update(order, host),
            Stage::Finish => {
                let state_digest = match order.task {
                    Task::Verify { hand_over } => self.survey(hand_over, host),
                    Task::Restore { from, state_digest } => {
                        self.restore(from, state_digest, host);
                        self.said.push(Report::Joined);
                        None
                    }
                    _ => None,
                };
                self.finish(order, Outcome { state_digest, ..Outcome::default() })
            }
            _ => self.reduce(Some(order.number), is_cancelled, host),
        }
    }

    fn load(order: &Order, is_cancelled: bool, host: &mut Host) -> Result<(), Fault> {
        let (micro_batches, set) = (&order.work.micro_batches, order.task.set());
        let mut indices = micro_batches.iter().flat_map(MicroBatch::indices);
        if micro_batches.is_empty() {
            Ok(())
        } else if is_cancelled {
            Err(Fault::new(FaultKind::Cancelled, "halted"))
        } else if host.fires(InjectedFault::ReadError) {
            Err(Fault::new(FaultKind::Io, "a read failed"))
        } else if let Some(index) =
            indices.find(|&it| host.scenario.bad_samples.contains(&(set, it)))
        {
            let mut fault = Fault::new(FaultKind::PluginTrap, "it trapped");
            (fault.set, fault.index, fault.sample_is_bad) = (Some(set), Some(index), true);
            Err(fault)
        } else {
            Ok(())
        }
    }

    fn compute(&mut self, order: &Order, revision: Option<&Revision>, host: &mut Host) -> Next {
        let Order { generation, number, task, work } = order;
        let revision = revision.filter(|_| task.set() == TRAINING_SET).into_iter();
        let bytes = revision.flat_map(|it| it.bytes.iter().flatten()).map(|&byte| byte.into());
        let model = bytes.fold(Key(self.weights), Key::at).at(work.epoch);
        let mut passes = Vec::new();
        self.sum = Sum::default();
        for micro in &work.micro_batches {
            if micro.leaf == 0 && task.step().is_some() && task.step() == host.scenario.deadly_step
            {
                return Next::Die;
            }
            let hash = micro.indices().fold(model.at(micro.position), Key::at);
            self.sum.gradient = self.sum.gradient.wrapping_add(hash.0);
            self.sum.indices.extend(micro.indices());
            passes.extend(task.gathers().then(|| pass(task, micro, hash)));
        }
        if !passes.is_empty() {
            self.said.push(Report::Gathered { generation: *generation, number: *number, passes });
        }
        self.busy = host.now - self.busy;
        let &Task::Train { step, .. } = task else { return self.go(Stage::Finish) };
        self.sum.is_not_finite = host.scenario.non_finite_steps.contains(&step)
            || host.fails_once(InjectedFault::NonFinite, step);
        self.go(Stage::Arrive)
    }

    fn update(&mut self, order: &Order, host: &mut Host) -> Next {
        let &Task::Train { step, ref rates, .. } = &order.task else { unreachable!() };
        let Sum { gradient, indices, is_not_finite } = std::mem::take(&mut self.sum);
        if is_not_finite || host.fails_once(InjectedFault::NonFiniteOnOneRank, step) {
            return self.fail(Some(order.number), Fault::new(FaultKind::NonFinite, "not finite"));
        }
        self.weights = Key(self.weights).at(step).at(rates[0].to_bits()).at(gradient).0;
        let totals = vec![(gradient % 1000) as f32, indices.len() as f32];
        host.used.insert(step, (order.work.epoch, indices));
        let busy = Duration::from_millis(self.busy);
        self.finish(order, Outcome { totals, busy, ..Outcome::default() })
    }

    fn finish(&mut self, order: &Order, outcome: Outcome) -> Next {
        self.order_gate.complete(order);
        self.said.push(Report::Done {
            generation: order.generation,
            number: order.number,
            outcome,
        });
        self.go(Stage::Idle)
    }
}

fn pass(task: &Task, micro: &MicroBatch, hash: Key) -> Pass {
    let (indices, loss) = (micro.indices().collect::<Vec<_>>(), (hash.0 % 1000) as f32);
    if *task == Task::Evaluate {
        let records = vec![indices.iter().map(|index| format!("{index} {loss}")).collect()];
        return Pass { totals: vec![loss, indices.len() as f32], records, ..Pass::default() };
    }
    let tensors = vec![("loss".into(), Tensor::vector(vec![loss; indices.len()]))];
    Pass { observation: Some(Observation { indices, tensors }), ..Pass::default() }
}
