//! Jobs that are decided and not yet committed. They outlive any generation: after a fault the same
//! jobs are assigned again, to whichever ranks there are.

use std::collections::VecDeque;

use trainer_base::Fault;

use crate::planner::{Done, Job};
use crate::{
    BadSample, Batching, CheckpointReason, Order, Outcome, Pass, SkippedSamples, StateId, Task,
    Work,
};

pub(crate) struct Pending {
    pub job: Job,
    /// For a verification: the checkpoints to make of it.
    pub reasons: Vec<CheckpointReason>,
    /// Samples that have failed in this job. They are left out from here on.
    pub bad_samples: Vec<BadSample>,
    pub was_not_finite: bool,
    pub fallback: Fallback,
    /// In the latest assignment. Until the next, some rank may yet turn out to have applied the
    /// step.
    is_skipped: bool,
    /// Likewise. Its ranks then take no later order.
    pub is_probed: bool,
    pub number: u64,
    pub shares: Vec<Share>,
}

/// What runs in place of a non-finite step.
#[derive(Default)]
pub(crate) enum Fallback {
    #[default]
    None,
    /// With the fault, which is reported once the probe has found its cause.
    Probe(Fault),
    Skip,
}

/// One rank's part, in the latest assignment.
pub(crate) struct Share {
    pub rank: usize,
    /// Its micro-batches, by their places in the batch.
    pub leaves: Vec<usize>,
    pub samples: usize,
    /// `None` until they arrive.
    pub passes: Option<Vec<Pass>>,
    pub outcome: Option<Outcome>,
}

impl Share {
    fn is_done(&self) -> bool {
        self.passes.is_some() && self.outcome.is_some()
    }
}

impl Pending {
    /// Among its shares, which are in the order of their ranks.
    fn place_of(&self, rank: usize) -> Option<usize> {
        self.shares.binary_search_by_key(&rank, |share| share.rank).ok()
    }

    pub fn is_done(&self) -> bool {
        self.shares.iter().all(Share::is_done)
    }

    /// Whether one rank has applied this step, and all that the others knew of it is here.
    pub fn can_be_salvaged(&self) -> bool {
        self.job.task.step().is_some()
            && !self.is_probed
            && self.shares.iter().all(|share| share.passes.is_some())
            && self.shares.iter().any(|share| share.outcome.is_some())
    }

    pub fn outcomes(&self) -> impl Iterator<Item = (usize, &Outcome)> {
        self.shares.iter().filter_map(|share| Some((share.rank, share.outcome.as_ref()?)))
    }

    pub fn into_done(mut self) -> Done {
        self.bad_samples.sort();
        let outcome = self.outcomes().next().map(|(_, it)| it.clone()).filter(|_| !self.is_skipped);
        let samples = self.shares.iter().map(|share| share.samples).sum();
        let computed = self.shares.iter().map(|share| (share.rank, share.leaves.len())).collect();
        let passes = self
            .shares
            .into_iter()
            .flat_map(|it| it.leaves.into_iter().zip(it.passes.unwrap_or_default()));
        let mut passes = Vec::from_iter(passes);
        passes.sort_by_key(|(leaf, _)| *leaf);
        Done {
            outcome,
            samples,
            computed,
            passes: passes.into_iter().map(|(_, pass)| pass).collect(),
            bad_samples: self.bad_samples,
            job: self.job,
        }
    }
}

pub(crate) struct Backlog {
    batching: Batching,
    pub jobs: VecDeque<Pending>,
    /// The generation of the latest assignment, and its ranks.
    pub generation: u64,
    pub members: Vec<usize>,
    /// The places of those that have no state yet. They get no work until the others have taken a step.
    newcomers: Vec<usize>,
    pub is_sharded: bool,
    /// Ranks below this are on the driver's own machine.
    home: usize,
    assigned: u64,
}

impl Backlog {
    pub fn new(batching: Batching, home: usize, is_sharded: bool) -> Self {
        Self {
            batching,
            jobs: VecDeque::new(),
            generation: 0,
            members: Vec::new(),
            newcomers: Vec::new(),
            is_sharded,
            home,
            assigned: 0,
        }
    }

    /// Returns its position, for [`assign`](Self::assign).
    pub fn push(&mut self, job: Job, reasons: Vec<CheckpointReason>) -> usize {
        self.jobs.push_back(Pending {
            job,
            reasons,
            bad_samples: Vec::new(),
            was_not_finite: false,
            fallback: Fallback::None,
            is_skipped: false,
            is_probed: false,
            number: 0,
            shares: Vec::new(),
        });
        self.jobs.len() - 1
    }

    /// Every job must then be assigned again, in order. With `newcomers`, the first is a verification that
    /// makes a copy for them.
    pub fn begin(&mut self, generation: u64, members: Vec<usize>, newcomers: Vec<usize>) {
        (self.generation, self.members, self.newcomers, self.assigned) =
            (generation, members, newcomers, 0);
    }

    pub fn push_front(&mut self, mut job: Job) {
        job.place = self.jobs.front().map_or(job.place, |next| next.job.place);
        self.push(job, Vec::new());
        self.jobs.rotate_right(1);
    }

    /// Each member's order for a job. `copy` is where a verification puts the state.
    pub fn assign(
        &mut self,
        at: usize,
        skipped: &SkippedSamples,
        copy: StateId,
    ) -> Vec<(usize, Order)> {
        let (task, work) = match (self.cut(at, skipped), &self.jobs[at].fallback) {
            ((Task::Train { step, rates, frozen, .. }, work), Fallback::Probe(_)) => {
                (Task::Probe { step, rates, frozen }, work)
            }
            (cut, _) => cut,
        };
        let parts = match task {
            Task::Train { .. } if self.is_sharded => work.in_turn(self.members.len()),
            _ => Work { idle: self.newcomers.clone(), ..work }.in_ranges(self.members.len()),
        };
        let takes_part =
            |(place, _): &(usize, _)| self.assigned > 0 || !self.newcomers.contains(place);
        let parts = self.members.iter().copied().zip(parts).enumerate().filter(takes_part);
        let parts = Vec::from_iter(parts.map(|(_, part)| part));
        if task.step().is_some() {
            self.newcomers.clear();
        }
        let (generation, number, pending) = (self.generation, self.assigned, &mut self.jobs[at]);
        self.assigned += 1;
        (pending.number, pending.is_skipped) = (number, matches!(task, Task::Skip { .. }));
        pending.is_probed = matches!(task, Task::Probe { .. });
        pending.shares.clear();
        if let Task::Verify { hand_over } = &mut pending.job.task {
            *hand_over = Some(copy);
        }
        // The last member has the least to compute, but a copy on the driver's machine crosses no
        // network.
        let ranks = || parts.iter().map(|(rank, _)| *rank);
        let copier = ranks().rfind(|&rank| rank < self.home).or(ranks().next_back());
        let orders = parts.into_iter().map(|(rank, work)| {
            let leaves = Vec::from_iter(work.micro_batches.iter().map(|micro| micro.leaf));
            let samples = work.micro_batches.iter().map(|micro| micro.indices().count()).sum();
            let passes = (!task.gathers() || leaves.is_empty()).then(Vec::new);
            pending.shares.push(Share { rank, leaves, samples, passes, outcome: None });
            let task = match &task {
                Task::Verify { .. } => Task::Verify {
                    hand_over: (self.is_sharded || copier == Some(rank)).then_some(copy),
                },
                task => task.clone(),
            };
            (rank, Order { generation, number, task, work })
        });
        orders.collect()
    }

    /// The job as one rank would be given it.
    pub fn whole_order(&self, at: usize, skipped: &SkippedSamples) -> Order {
        let (task, work) = self.cut(at, skipped);
        Order { generation: 0, number: 0, task, work }
    }

    fn cut(&self, at: usize, skipped: &SkippedSamples) -> (Task, Work) {
        let Pending { job, fallback, .. } = &self.jobs[at];
        if let (Fallback::Skip, Some(step)) = (fallback, job.task.step()) {
            return (Task::Skip { step }, Work::default());
        }
        let set = job.task.set();
        let earlier = self.jobs.iter().take(at + 1).flat_map(|pending| &pending.bad_samples);
        let uncommitted: Vec<_> = earlier.map(|sample| (sample.set, sample.index)).collect();
        let is_hole = |place| skipped.holes.contains(&place) || uncommitted.contains(&place);
        let places = job.indices.iter().map(|&index| (!is_hole((set, index))).then_some(index));
        let micro_batches = self.batching.cut(job.position, &Vec::from_iter(places));
        (
            job.task.clone(),
            Work { epoch: job.epoch, leaves: micro_batches.len(), idle: Vec::new(), micro_batches },
        )
    }

    pub fn share(&mut self, generation: u64, number: u64, rank: usize) -> Option<&mut Share> {
        let is_current = generation == self.generation;
        let pending = self.jobs.iter_mut().find(|it| is_current && it.number == number)?;
        pending.place_of(rank).map(|at| &mut pending.shares[at])
    }

    /// The positions of the jobs that a rank has not done, oldest first.
    pub fn owed_by(&self, rank: usize) -> impl Iterator<Item = usize> {
        let owes =
            move |job: &Pending| job.place_of(rank).is_some_and(|at| !job.shares[at].is_done());
        (0..self.jobs.len()).filter(move |&at| owes(&self.jobs[at]))
    }
}
